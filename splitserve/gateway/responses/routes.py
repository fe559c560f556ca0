"""The routes of the Responses API.

FastAPI publishes a route's name and docstring in the OpenAPI document.
"""

from fastapi import FastAPI, Request
from fastapi.responses import Response

from splitserve.gateway.bodies import parse_body, takes_body
from splitserve.gateway.dialect import Dialect, read_bearer
from splitserve.gateway.errors import ApiError
from splitserve.gateway.openai.errors import error_body
from splitserve.gateway.responses.replies import ResponseWriter
from splitserve.gateway.responses.requests import ResponsesBody
from splitserve.gateway.streaming import GenerationResponse
from splitserve.gateway.upstream import Routers

_RESPONSES_PATH = "/v1/responses"


def _add_routes(app: FastAPI, routers: Routers) -> None:
    def respond(body: ResponsesBody) -> Response:
        return GenerationResponse(routers, [body.to_grpc()], ResponseWriter(body), body.stream)

    @app.post(_RESPONSES_PATH, openapi_extra=takes_body(ResponsesBody))
    async def responses(request: Request) -> Response:
        return await parse_body(request, ResponsesBody, respond)

    @app.api_route(
        f"{_RESPONSES_PATH}/{{rest:path}}",
        methods=["GET", "POST", "DELETE"],
        include_in_schema=False,
    )
    async def stored_response(request: Request) -> Response:
        route = f"{request.method} {request.url.path}"
        message = f"{route} is not supported. No response is stored here, whatever store says."
        raise ApiError(404, message, code="not_found")


RESPONSES = Dialect(
    add_routes=_add_routes,
    path_prefixes=(_RESPONSES_PATH,),
    generation_paths=(_RESPONSES_PATH,),
    bodies=(ResponsesBody,),
    read_authorization=read_bearer,
    error_body=error_body,
)
