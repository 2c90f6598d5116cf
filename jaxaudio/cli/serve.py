"""jaxaudio serve"""

from pathlib import Path
from typing import Annotated

import typer

from jaxaudio.cli.common import LexiconFile, LoadOptions, with_load_flags
from jaxaudio.errors import import_extra
from jaxaudio.models.registry import DEFAULT_MODEL
from jaxaudio.server.model_pool import ModelPool, open_served
from jaxaudio.server.settings import Settings, default_data_folder
from jaxaudio.text.lexicon import Lexicon


@with_load_flags
def serve(
    options: LoadOptions,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help="A model to serve; may be repeated.", show_default=DEFAULT_MODEL),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, typer.Option(help="The port to listen on; 0 picks a free one.")] = Settings.port,
    api_key: Annotated[str | None, typer.Option(envvar="JAXAUDIO_API_KEY", help="Require this bearer token.")] = None,
    queue: Annotated[int, typer.Option(help="Requests that may wait for a model, beyond its batch.")] = Settings.queue,
    max_characters: Annotated[int, typer.Option(help="The longest text, style or lyrics.")] = Settings.max_characters,
    max_upload_mib: Annotated[int, typer.Option(help="The largest upload, in MiB.")] = Settings.max_upload_mib,
    data: Annotated[
        Path | None,
        typer.Option(help="Where uploaded voices and songs are kept.", show_default="$XDG_DATA_HOME/jaxaudio/server"),
    ] = None,
    lexicon: LexiconFile = None,
) -> None:
    """Serve speech over OpenAI's Speech and Realtime protocols, songs as jobs, and a page to try them.

    The first speech model and the first song model are the defaults. The lexicon is read at the start and applies to
    all speech; a request cannot bring its own. If XDG_DATA_HOME is unset, the data folder is under ~/.local/share.
    """
    settings = Settings(
        host=host,
        port=port,
        api_key=api_key,
        queue=queue,
        max_characters=max_characters,
        max_upload_mib=max_upload_mib,
        data=data or default_data_folder(),
        lexicon=Lexicon.of(lexicon) if lexicon else None,
    )
    for module in ("fastapi", "uvicorn", "prometheus_client", "python_multipart", "websockets"):
        import_extra(module, "serve")  # FastAPI and uvicorn would miss the last two only when they are first used
    from jaxaudio.server.process import Server

    pool = ModelPool(*open_served(models or [DEFAULT_MODEL], options), settings.queue)
    Server(pool, settings).run_until_stopped()
