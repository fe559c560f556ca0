"""A DNS server on loopback, which gRPC asks about the targets that `target` makes."""

import socket
import socketserver
import struct
import threading

_HEADER = struct.Struct("!HHHHHH")
_ANSWER_FLAGS = 0x8180
_TYPE_A = 1
# An answer has a pointer to the question's name, a type, a class, a TTL and its data's length.
_ANSWER = struct.pack("!HHHIH", 0xC00C, _TYPE_A, 1, 0, 4)


class DnsServer(socketserver.UDPServer):
    """Gives every name the IPv4 `address`. While that is None, it answers nothing."""

    def __init__(self, address=None):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.address = address
        self.answers = 0
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def target(self, port):
        return f"dns://127.0.0.1:{self.server_address[1]}/service.test:{port}"

    def finish_request(self, request, client_address):
        query, connection = request
        if self.address is None:
            return
        # A question is a name that ends in a zero byte, a type and a class.
        name_end = query.index(0, _HEADER.size) + 1
        question = query[_HEADER.size : name_end + 4]
        (record_type,) = struct.unpack_from("!H", query, name_end)
        answers = [_ANSWER + socket.inet_aton(self.address)] if record_type == _TYPE_A else []
        query_id = _HEADER.unpack_from(query)[0]
        header = _HEADER.pack(query_id, _ANSWER_FLAGS, 1, len(answers), 0, 0)
        connection.sendto(b"".join([header, question, *answers]), client_address)
        self.answers += len(answers)
