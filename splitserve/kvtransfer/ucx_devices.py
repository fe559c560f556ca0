"""Asks UCX which devices it can open, through its public C interface. NIXL does not say."""

import ctypes
import re
import tempfile

# A line reads, for example, "# resource 2 : md 1 dev 1 flags -- rc_verbs/mlx5_0:1".
_RESOURCE = re.compile(r"resource .* \w+/(\S+)$", re.MULTILINE)
_API_VERSION = (1, 14)
_PARAM_FIELD_FEATURES = 1 << 0
_FEATURE_RMA = 1 << 1


def opened_devices(ucx: ctypes.CDLL) -> set[str]:
    """The devices of a context that is made with the UCX_ variables that are set now."""
    config = ctypes.c_void_p()
    if ucx.ucp_config_read(None, None, ctypes.byref(config)):
        return set()
    # These are the first two fields of ucp_params_t. The first says that UCX may read no others.
    params = (ctypes.c_uint64 * 32)(_PARAM_FIELD_FEATURES, _FEATURE_RMA)
    context = ctypes.c_void_p()
    has_failed = ucx.ucp_init_version(*_API_VERSION, params, config, ctypes.byref(context))
    ucx.ucp_config_release(config)
    if has_failed:
        return set()
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    with tempfile.NamedTemporaryFile("r") as report:
        stream = ctypes.c_void_p(libc.fopen(report.name.encode(), b"w"))
        ucx.ucp_context_print_info(context, stream)
        libc.fclose(stream)
        ucx.ucp_cleanup(context)
        return set(_RESOURCE.findall(report.read()))
