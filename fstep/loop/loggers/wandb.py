"""Weights & Biases, through its own client."""

import inspect
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any

from fstep.loop.loggers.base import Logger
from fstep.loop.loggers.call_batcher import CallBatcher
from fstep.loop.loggers.values import Histogram, Image

# The client holds rows back from its file for 15 seconds, which a killed job would lose.
_ALWAYS = {"x_transaction_log_flush_interval": 0.25}
_SECONDS_TO_FINISH = 60.0  # By default, it tries to upload for ever.
# Its system monitor asks cloud metadata services about the machine, even offline.
_OFFLINE = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}


class WandbLogger(Logger):
    """A logger that writes to a Weights & Biases run.

    The run starts at its first use, so that `load_state_dict` can name the run to go on with.
    Without an API key, or if the server cannot be reached, it warns and logs offline. Given no
    options while a run of your own is active, it logs to that run and leaves it open.

    `close` gives up on the upload after 60 seconds, or wandb's setting `finish_timeout`, and warns.

    Args:
        **options: Those of `wandb.init`, such as `project`, `config` and `mode`.

    Raises:
        TypeError: `wandb.init` has no such option.
    """

    def __init__(self, **options: Any) -> None:
        import wandb

        try:
            inspect.signature(wandb.init).bind(**options)
        except TypeError as error:
            raise TypeError(f"WandbLogger takes the options of wandb.init, and {error}.") from None
        settings = options.get("settings") or {}
        if isinstance(settings, wandb.Settings):
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        wandb.Settings(**{**settings, "mode": options.get("mode") or "offline"})  # Checks them.
        self._options, self._settings = options, settings
        self._id: str | None = options.get("id") or settings.get("run_id")
        self._is_named = self._id is not None
        self._run: Any = None
        self._batcher = CallBatcher()
        self._is_borrowed = False
        self._failure: Exception | None = None

    @property
    def run(self) -> Any:
        """The `wandb.Run`, for artifacts, tables and the like. Asking for it starts it.

        On other ranks than 0 it is a disabled one, which records nothing.
        """
        self._batcher.flush()
        return self._opened()

    def write(self, row: dict[str, Any], step: int) -> None:
        media = {name: v for name, v in row.items() if isinstance(v, Histogram | Image)}
        if plain := {name: value for name, value in row.items() if name not in media}:
            self._send(self._opened(), plain, step)
        if media:  # Apart, so that a picture that cannot be stored costs no number.
            self._send(self._opened(), {name: _media(v) for name, v in media.items()}, step)

    def state_dict(self) -> dict[str, Any]:
        self._batcher.flush()  # A resumed run will not log these steps again.
        if self._id is None:
            self._attempt("write", self._opened)
        return {} if self._id is None else {"id": self._id}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not self._is_named and saved.get("id", self._id) != self._id:
            self.close()
            self._id = saved["id"]

    def close(self) -> None:
        self._finish(0)

    def __exit__(self, *exception: Any) -> None:
        self._finish(int(isinstance(exception[1], Exception)))

    def _send(self, run: Any, values: dict[str, Any], step: int) -> None:
        """One `run.log` takes as long as several small steps, and half of that in a burst."""
        row = {**values, "step": step, "_timestamp": time.time()}
        self._batcher.add(lambda: self._attempt("write", run.log, row))
        if self._is_borrowed:  # Its owner may finish it at any moment.
            self._batcher.flush()

    def _finish(self, exit_code: int) -> None:
        self._batcher.flush()
        run, self._run = self._run, None
        if run is not None and not self._is_borrowed:
            self._attempt("close", _finish_run, run, exit_code)

    def _opened(self) -> Any:
        if self._failure is not None:  # Each new try could wait for a timeout.
            raise self._failure.with_traceback(None)
        if self._run is None:
            try:
                self._run = self._start()
            except Exception as error:
                self._failure = error
                raise
            self._id = self._run.id
            # wandb drops a row whose own step is lower than the last, and a resumed run repeats
            # steps. On an axis of ours it keeps them all.
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")
        return self._run

    def _start(self) -> Any:
        import wandb

        self._is_borrowed = wandb.run is not None and not self._options and not self.is_silent
        if self._is_borrowed:
            return wandb.run
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It, too, ignores offline mode.
        if self.is_silent:
            return wandb.init(mode="disabled", reinit="create_new", settings=_OFFLINE)
        defaults = wandb.setup().settings
        mode = self._options.get("mode") or self._settings.get("mode") or defaults.mode
        if mode in ("offline", "dryrun", "disabled"):
            return self._init(mode, defaults, _OFFLINE)
        try:
            if self._settings.get("api_key") or _has_key():
                return self._init(mode, defaults, {})
            reason = "wandb has no API key: run `wandb login`, or set WANDB_API_KEY."
        except wandb.Error as error:
            reason = f"wandb could not start online ({error})."
        advice = "This run is logged offline. Upload it later with `wandb sync`."
        warnings.warn(f"{reason} {advice}", RuntimeWarning, stacklevel=7)
        return self._init("offline", defaults, _OFFLINE)

    def _init(self, mode: str, defaults: Any, settings: dict[str, Any]) -> Any:
        import wandb

        # Offline too: `wandb sync` then appends this part to the run, and does not replace it.
        chosen = {**vars(defaults), **self._settings, **self._options}
        is_chosen = any(chosen.get(key) for key in ("resume", "resume_from", "fork_from"))
        options: dict[str, Any] = {"reinit": "create_new", **self._options}
        options |= {} if is_chosen else {"resume": "allow"}
        limit = {"finish_timeout": defaults.finish_timeout or _SECONDS_TO_FINISH}
        settings = _ALWAYS | limit | {"finish_timeout_raises": True} | settings | self._settings
        options |= {"id": self._id, "mode": mode, "settings": settings}
        return wandb.init(**options)


def _finish_run(run: Any, exit_code: int) -> None:
    try:
        run.finish(exit_code)
    except TimeoutError:
        raise TimeoutError(
            f"the upload took more than {run.settings.finish_timeout:g} seconds. Send the rest "
            f"with `wandb sync {run.settings.sync_dir}`"
        ) from None


def _has_key() -> bool:
    import wandb

    if wandb.run is not None:  # `login` then declines to look.
        return not (wandb.run.offline or wandb.run.disabled)
    return wandb.login(prompt=False, verify=False)


def _media(value: Histogram | Image) -> Any:
    import wandb

    if isinstance(value, Histogram):
        return wandb.Histogram(np_histogram=(value.counts, value.edges))  # type: ignore[arg-type]
    import PIL.Image

    return wandb.Image(PIL.Image.fromarray(value.pixels))  # wandb would rescale an array.
