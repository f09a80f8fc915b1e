"""The OpenAPI document. It names an application's tables and event types only to tokens that may use them."""

from fastapi import APIRouter, Request

from workers.http.context import Context
from workers.http.responses import Json
from workers.http.typed_schema import typed_schema

WITHOUT_A_TOKEN = "With a token, this document also has your own tables and event types, as `projections openapi` does."

router = APIRouter(include_in_schema=False)


@router.get("/openapi.json")
async def show_schema(request: Request, context: Context) -> Json:
    generic, access = request.app.openapi(), request.scope.get("access")
    return Json(await context.read(typed_schema, generic, context.service, access) if access else generic)
