"""A stage that regraft does not have, as one package. It writes a note beside each checkpoint's graft."""

from regraft.core.findings import Finding
from regraft.core.settings import Settings
from regraft.run.record import Entry, changing
from regraft.run.stage import Action, Done, Section, Stage


class StampSettings(Settings):
    text: str = "approved"
    """What each stamp says."""
    but: list[str] = []
    """Checkpoints that get no stamp yet."""


class Stamped(Entry):
    key_in_record = "stamp"

    text: str = ""


class Stamp(Stage):
    name = "stamp"
    section = Section("stamp", StampSettings, "If present, write a stamp for each graft.")

    def check(self, context, outlook):
        if settings := context.settings(StampSettings):
            yield Finding("ok", "stamp", f"each graft is stamped {settings.text}.")

    def todo(self, snapshot):
        if settings := snapshot.context.settings(StampSettings):
            for model in snapshot.checkpoints.values():
                if model.has_graft and not model.record.get(Stamped).text and model.name not in settings.but:
                    yield Action(self, model.name, model)

    def run(self, context, action, progress):
        text = context.settings(StampSettings).text
        (context.root / f"{action.name}.stamp").write_text(text)
        with changing(context.root, action.name, Stamped) as entry:
            entry.text = text
        return Done(f"{action.name} is stamped")

    def holds(self, run):
        return {model.name: "it has no stamp" for model in run.checkpoints if not model.record.get(Stamped).text}

    def files(self, root, model):
        return root.glob(f"{model.name}.stamp")

    def facts(self, run, model):
        return {"stamp": model.record.get(Stamped).text or None}
