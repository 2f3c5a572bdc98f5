"""Reads a request's body: JSON, or a form with a file."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from forerun.errors import ForerunError
from forerun.server.gate import is_form
from forerun.server.limits import MAX_JSON_BYTES, MAX_UPLOADS_AT_ONCE, RefusalError
from forerun.server.questions import parsed_json
from forerun.server.uploads import Uploads, model_file_name

_MOST_FIELDS = 200


class Bodies:
    def __init__(self, uploads: Uploads) -> None:
        self._uploads, self._arriving = uploads, asyncio.Semaphore(MAX_UPLOADS_AT_ONCE)

    async def row(self, request: Request) -> Any:
        """A form's file becomes the model. JSON is read whatever type it claims, since `curl -d` claims another."""
        if not is_form(request):
            return parsed_json(await request.body())
        row, reference = await self.form(request, model_file_name)
        if reference and "model" in row:
            raise ForerunError("The form has both a file and a model. Leave one out.")
        return row | ({"model": reference} if reference else {})

    async def file(self, request: Request, name_of: Callable[[str], str]) -> str:
        reference = (await self.form(request, name_of))[1] if is_form(request) else ""
        if not reference:
            raise ForerunError(
                "The request holds no file. Send one as multipart/form-data, as curl -F file=@FILE does."
            )
        return reference

    async def form(self, request: Request, name_of: Callable[[str], str]) -> tuple[dict[str, Any], str]:
        """The fields, with a list for one that is repeated, and the reference of the file if there is one."""
        if self._arriving.locked():
            raise RefusalError(503, f"{MAX_UPLOADS_AT_ONCE} uploads are arriving already. Try again soon.")
        fields: dict[str, list[Any]] = {}
        reference = ""
        try:
            parsing = request.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=MAX_JSON_BYTES)
            async with self._arriving, parsing as form:
                for name, value in form.multi_items():
                    if isinstance(value, UploadFile):
                        reference = await asyncio.to_thread(
                            self._uploads.add, name_of(value.filename or ""), value.file
                        )
                    elif value:
                        is_json = value.lstrip().startswith(("{", "["))
                        fields.setdefault(name, []).append(
                            parsed_json(value, f"The field {name!r:.60}") if is_json else value
                        )
        except (HTTPException, ValueError, LookupError) as error:
            cause = str(getattr(error, "detail", error)).rstrip(".")
            raise ForerunError(f"Cannot read the form: {cause}. Send one file, with the settings as fields.") from error
        return {name: values if values[1:] else values[0] for name, values in fields.items()}, reference
