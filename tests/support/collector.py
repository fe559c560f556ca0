"""An OTLP receiver on loopback, over both gRPC and HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_endpoint = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _HttpHandler)
        self._http.collector = self
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}/v1/traces"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans(self, trace_id=None):
        return [
            span
            for export in list(self.exports)
            for resource in export.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        ]


class _HttpHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = trace_service_pb2.ExportTraceServiceRequest.FromString(body)
        self.server.collector.Export(request, None)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def check_connected(spans, root_id):
    """Every span must lead to the root by way of spans that arrived."""
    parents = {span.span_id.hex(): span.parent_span_id.hex() for span in spans}
    for span_id in parents:
        while span_id in parents:
            span_id = parents[span_id]
        assert span_id == root_id
