"""The HTTP API. Each dialect, such as OpenAI's, is translated to and from the router's gRPC API."""
