"""Translates between this package's types and the messages of prefill.proto."""

from splitserve.kvcache.spec import FULL, WINDOW, HeadShare
from splitserve.kvtransfer.endpoint import Source
from splitserve.kvtransfer.transport import Peer
from splitserve.v1 import prefill_pb2

# The field of HandoffReply that announces each cache group's blocks.
ANNOUNCEMENT_FIELDS = {FULL: "blocks", WINDOW: "window"}


def source_to_message(source: Source) -> prefill_pb2.Source:
    return prefill_pb2.Source(
        name=source.peer.name,
        endpoint=source.peer.endpoint,
        first_layer=source.layers.start,
        layer_count=len(source.layers),
        window_offset=source.offsets.get(WINDOW, 0),
        head_share=source.heads.number,
        head_shares=source.heads.shares,
    )


def source_from_message(message: prefill_pb2.Source) -> Source:
    return Source(
        peer=Peer(message.name, message.endpoint),
        layers=range(message.first_layer, message.first_layer + message.layer_count),
        offsets={FULL: 0, WINDOW: message.window_offset},
        heads=HeadShare(message.head_share, message.head_shares or 1),
    )
