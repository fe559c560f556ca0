#!/bin/sh
# Calls the router's gRPC API. With `splitserve up` running: sh examples/grpcurl.sh [HOST:PORT]
# With an API key, add: -H "authorization: Bearer $KEY"
set -e
address=${1:-127.0.0.1:50051}

grpcurl -plaintext "$address" list
grpcurl -plaintext "$address" grpc.health.v1.Health/Check
grpcurl -plaintext -max-time 60 -d '{"prompt": "Hello", "max_tokens": 8}' \
    "$address" splitserve.v1.Router/Generate
grpcurl -plaintext -d '{"messages": [{"role": "user", "content": "Is Paris in France?"}],
    "json_schema": "{\"type\": \"boolean\"}"}' "$address" splitserve.v1.Router/Generate
