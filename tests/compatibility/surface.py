"""Describes the public surface that docs/api.md promises to keep, and finds what a change broke.

A surface maps the name of each public thing to its properties. A name extends its owner's by one
word, so "splitserve up --port" belongs to "splitserve up". The files in released/ hold the surface
of the last release. When you make a release, record its surface with:

    python -m tests.compatibility.surface
"""

import asyncio
import importlib
import inspect
import json
import pkgutil
import re
import socket
import typing
from pathlib import Path

import httpx
from google.protobuf import descriptor_pb2

import splitserve
import splitserve.client
import splitserve.v1

RELEASED = Path(__file__).with_name("released")

_SCHEMA_LIMITS = (
    "minimum",
    "exclusiveMinimum",
    "maximum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "maxProperties",
    "pattern",
)
_CLIENT_SPECIAL_METHODS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def find_breaks(released, current):
    """Returns a sentence for each thing that went or changed, or that callers must newly give."""
    breaks = []
    for name, properties in released.items():
        if name in current:
            breaks += _changed_properties(name, properties, current[name])
        else:
            breaks.append(f"{name} is gone.")
    for name, properties in current.items():
        owner = name.rpartition(" ")[0]
        if name not in released and owner in released and properties.get("required"):
            breaks.append(f"{name} is new, so it cannot be required.")
    return breaks


def _changed_properties(name, released, current):
    for key in released | current:
        before = released.get(key)
        after = current.get(key)
        # A list, of choices or spellings for example, may grow.
        if isinstance(before, list) and isinstance(after, list):
            is_kept = all(item in after for item in before)
        elif key == "repeatable":
            # A flag may become repeatable.
            is_kept = after or not before
        else:
            is_kept = before == after
        if not is_kept:
            yield f"{name}: {key} was {before!r}, and is now {after!r}."


def _properties(**properties):
    """Leaves out the properties that are unset, which keeps the recorded files short."""
    return {
        key: value for key, value in properties.items() if value is not None and value is not False
    }


def describe_commands(command, name="splitserve"):
    """Describes a Typer command with its flags, arguments and subcommands."""
    surface = {name: {}}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        if parameter.hidden:
            continue
        if parameter in arguments:
            properties = {"position": arguments.index(parameter)}
            key = f"{name} {parameter.name.upper()}"
        else:
            properties = {"spellings": parameter.opts + parameter.secondary_opts}
            key = f"{name} {parameter.opts[0]}"
        surface[key] = properties | _describe_value(parameter)
    for word, subcommand in getattr(command, "commands", {}).items():
        surface |= describe_commands(subcommand, f"{name} {word}")
    return surface


def _describe_value(parameter):
    descriptor = parameter.type_descriptor
    if descriptor.choices:
        type_name = "choice"
    elif descriptor.parameter_info.parser:
        type_name = parameter.metavar.lower()
    elif descriptor.is_list:
        type_name = typing.get_args(descriptor.annotation)[0].__name__
    else:
        type_name = descriptor.annotation.__name__
    default = parameter.default
    return _properties(
        type=type_name,
        choices=list(descriptor.choices) if descriptor.choices else None,
        default=str(default) if isinstance(default, Path) else default,
        min=parameter.min,
        max=parameter.max,
        required=parameter.required,
        repeatable=parameter.multiple or parameter.nargs == -1,
        variable=parameter.envvar,
    )


def describe_routes(openapi):
    """Describes each HTTP route of an OpenAPI document, with every field of its request body."""
    surface = {}
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            surface[route] = {}
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                for alternative in _alternatives(schema, openapi):
                    _add_members(surface, route, alternative, openapi)
    return surface


def _alternatives(schema, openapi):
    """Follows references and unions, so that the names of the gateway's classes do not matter."""
    if "$ref" in schema:
        class_name = schema["$ref"].rpartition("/")[2]
        return _alternatives(openapi["components"]["schemas"][class_name], openapi)
    options = schema.get("anyOf") or schema.get("oneOf")
    if not options:
        return [schema]
    return [alternative for option in options for alternative in _alternatives(option, openapi)]


def _add_members(surface, owner, schema, openapi):
    for name, member in schema.get("properties", {}).items():
        is_required = name in schema.get("required", [])
        _add_field(surface, f"{owner} {name}", member, openapi, is_required)
    if schema.get("items"):
        _add_field(surface, f"{owner} [item]", schema["items"], openapi)
    if isinstance(schema.get("additionalProperties"), dict):
        _add_field(surface, f"{owner} [value]", schema["additionalProperties"], openapi)


def _add_field(surface, name, schema, openapi, is_required=False):
    # Two members of a union may have a field of the same name, and then they share an entry.
    properties = surface.setdefault(name, {"accepts": []})
    properties |= _properties(default=schema.get("default"), required=is_required)
    for alternative in _alternatives(schema, openapi):
        properties["accepts"] = sorted({*properties["accepts"], *_accepted_values(alternative)})
        _add_members(surface, name, alternative, openapi)


def _accepted_values(schema):
    if "const" in schema:
        return [repr(schema["const"])]
    if "enum" in schema:
        return [repr(value) for value in schema["enum"]]
    limits = [f"{limit}={schema[limit]}" for limit in _SCHEMA_LIMITS if limit in schema]
    return [" ".join([schema.get("type", "anything"), *limits])]


def describe_protobuf():
    """Describes the services, messages and enums in the generated modules."""
    surface = {}
    for module in _generated_modules():
        if not module.__name__.endswith("_pb2"):
            continue
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        _add_types(surface, file.package, file.message_type, file.enum_type)
        for service in file.service:
            service_name = f"{file.package}.{service.name}"
            surface[service_name] = {"kind": "service"}
            for method in service.method:
                surface[f"{service_name} {method.name}"] = _properties(
                    request=method.input_type,
                    reply=method.output_type,
                    streams_requests=method.client_streaming,
                    streams_replies=method.server_streaming,
                )
    return surface


def _add_types(surface, scope, messages, enums):
    for enum in enums:
        surface[f"{scope}.{enum.name}"] = {"kind": "enum"}
        for value in enum.value:
            surface[f"{scope}.{enum.name} {value.name}"] = {"number": value.number}
    for message in messages:
        message_name = f"{scope}.{message.name}"
        surface[message_name] = {"kind": "message"}
        for field in message.field:
            surface[f"{message_name} {field.name}"] = _describe_field(field, message)
        _add_types(surface, message_name, message.nested_type, message.enum_type)


def _describe_field(field, message):
    label = None
    if field.label == field.LABEL_REPEATED:
        label = "repeated"
    elif field.proto3_optional:
        label = "optional"
    elif field.HasField("oneof_index"):
        label = f"oneof {message.oneof_decl[field.oneof_index].name}"
    scalar_type = field.Type.Name(field.type).removeprefix("TYPE_").lower()
    return _properties(number=field.number, type=field.type_name or scalar_type, label=label)


def _generated_modules():
    names = sorted(module.name for module in pkgutil.iter_modules(splitserve.v1.__path__))
    return [importlib.import_module(f"splitserve.v1.{name}") for name in names]


def describe_python():
    """Describes `__version__`, the client, and what each generated module defines."""
    surface = {"splitserve.__version__": {"type": type(splitserve.__version__).__name__}}
    for name in splitserve.client.__all__:
        surface |= _describe_export(f"splitserve.client.{name}", getattr(splitserve.client, name))
    for module in _generated_modules():
        surface[module.__name__] = {}
        for name in _generated_names(module):
            surface[f"{module.__name__} {name}"] = {}
    return surface


def _generated_names(module):
    if module.__name__.endswith("_pb2"):
        file = module.DESCRIPTOR
        return [*file.message_types_by_name, *file.enum_types_by_name]
    return [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    ]


def _describe_export(name, value):
    if typing.is_typeddict(value):
        surface = {name: {"kind": "TypedDict"}}
        for key, annotation in typing.get_type_hints(value).items():
            is_required = key in value.__required_keys__
            surface[f"{name} {key}"] = _properties(types=_types(annotation), required=is_required)
        return surface
    if not inspect.isclass(value):
        return {name: {"types": _types(value)}}

    surface = {name: {"kind": "exception" if issubclass(value, Exception) else "class"}}
    for method_name, method in inspect.getmembers(value, inspect.isfunction):
        if method_name in _CLIENT_SPECIAL_METHODS or not method_name.startswith("_"):
            surface |= _describe_method(f"{name} {method_name}", method)
    return surface


def _describe_method(name, method):
    signature = inspect.signature(method, eval_str=True)
    is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
    returns = _type_name(signature.return_annotation)
    surface = {name: _properties(returns=returns, is_async=is_async)}

    _self, *parameters = signature.parameters.values()
    for position, parameter in enumerate(parameters):
        key = parameter.name
        has_default = parameter.default is not parameter.empty
        # Callers never see the names of *args and **kwargs.
        if parameter.kind is parameter.VAR_POSITIONAL:
            key = "*"
        elif parameter.kind is parameter.VAR_KEYWORD:
            key = "**"
        surface[f"{name} {key}"] = _properties(
            position=position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None,
            types=_types(parameter.annotation),
            default=repr(parameter.default) if has_default else None,
            required=key == parameter.name and not has_default,
        )
    return surface


def _types(annotation):
    """Lists the members of a union, so that a union may gain one."""
    return _type_name(annotation).split(" | ")


def _type_name(annotation):
    """Spells a type without its modules, which differ between versions of Python."""
    if typing.get_origin(annotation) is typing.Unpack:
        return f"Unpack[{_type_name(typing.get_args(annotation)[0])}]"
    return re.sub(r"(\w+\.)+", "", inspect.formatannotation(annotation))


async def _fetch_openapi():
    """Runs a gateway for long enough to ask it for its OpenAPI document."""
    from splitserve.config import GatewayConfig
    from splitserve.gateway.app import run_gateway
    from splitserve.rpc.lifecycle import InProcessSupervisor

    # The document needs no router, so the gateway is given a port on which nothing listens.
    with socket.socket() as no_router:
        no_router.bind(("127.0.0.1", 0))
        config = GatewayConfig(routers=(f"127.0.0.1:{no_router.getsockname()[1]}",), port=0)
        supervisor = InProcessSupervisor()
        gateway = asyncio.create_task(run_gateway(config, supervisor))
        url = await asyncio.wait_for(supervisor.address, 30)
        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            response = await client.get(f"{url}/openapi.json")
        supervisor.wind_down()
        await asyncio.wait([gateway])
    return response.json()


def _current_commands():
    from splitserve.cli.main import build_command

    return describe_commands(build_command())


def _current_routes():
    return describe_routes(asyncio.run(_fetch_openapi()))


# Each part of the surface has a file in released/, and a function that describes today's code.
PARTS = {
    "commands": _current_commands,
    "http": _current_routes,
    "protobuf": describe_protobuf,
    "python": describe_python,
}


def read_released(part):
    return json.loads((RELEASED / f"{part}.json").read_text())


def write_released(part, surface):
    """Writes one entry to a line, so that a diff of the file reads as a list of changes."""
    lines = [f"{json.dumps(name)}: {json.dumps(surface[name])}" for name in sorted(surface)]
    (RELEASED / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for part, describe in PARTS.items():
        write_released(part, describe())
