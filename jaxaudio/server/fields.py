"""Checking the fields of a body, form or message with pydantic, and refusing them in OpenAI's error shape."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainValidator, ValidationError, ValidationInfo
from pydantic_core import PydanticKnownError
from starlette.datastructures import UploadFile

from jaxaudio.server.errors import ApiError
from jaxaudio.server.settings import Settings

_CODES = {"missing": "missing_required_parameter", "extra_forbidden": "unsupported_parameter"}
_MESSAGES = {  # by the type of pydantic's error
    "missing": "{name} is missing or blank.",
    "extra_forbidden": "The server does not take {name}.",
    "string_type": "{name} must be text.",
    "bool_type": "{name} must be true or false.",
    "model_type": "{name} must be an object.",
    "literal_error": "{name} must be one of {choices}, not {input!r:.60}.",
}


class Fields(BaseModel):
    """No value is converted to another type. Unknown fields are left to the caller."""

    model_config = ConfigDict(strict=True, arbitrary_types_allowed=True)

    @classmethod
    def read(cls, given: Mapping[str, Any], settings: Settings) -> Self:
        """Check `given`, and raise an `ApiError` that names the first field that is wrong."""
        try:
            return cls.model_validate(dict(given), context=settings)
        except ValidationError as refusal:
            error = refusal.errors()[0]
            name = ".".join(map(str, error["loc"]))[:100]
            choices = error.get("ctx", {}).get("expected", "").replace("'", "").replace(" or ", ", ")
            message = _MESSAGES.get(error["type"], "{name}: {msg}.").format(name=name, choices=choices, **error)
            raise ApiError(message, code=_CODES.get(error["type"], "invalid_value"), param=name) from None


def limited(limit: int | None = None, is_required: bool = False) -> AfterValidator:
    """Refuse a text of over `limit` characters, or else over --max-characters. A blank one counts as absent."""

    def check(text: str | None, info: ValidationInfo[Any]) -> str | None:
        if text and len(text) > (most := limit or info.context.max_characters):
            message = f"{info.field_name} has {len(text):,} characters, over the limit of {most:,}."
            raise ApiError(message, 413, "string_above_max_length", info.field_name)
        if text and text.strip():
            return text
        if is_required:
            raise PydanticKnownError("missing")
        return None

    return AfterValidator(check)


def _file(value: object, info: ValidationInfo) -> UploadFile | None:
    if isinstance(value, UploadFile):  # a browser sends an empty part when no file was picked
        return value if value.size or value.filename else None
    if value:
        name = info.field_name
        raise ApiError(f"{name} must be an uploaded file. The server opens no paths or addresses.", param=name)
    return None


Text = Annotated[str | None, limited()]
RequiredText = Annotated[str, limited(is_required=True)]
File = Annotated[UploadFile | None, PlainValidator(_file)]
