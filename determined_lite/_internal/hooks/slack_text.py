"""The wording of Slack messages. Users' text is escaped, and messages are cut to Slack's limit."""

from collections.abc import Mapping, Sequence

from determined_lite._internal.hooks.base import Alert, Checkpoint, End, Position, Start
from determined_lite._internal.hooks.run import Link

Event = Start | Checkpoint | Position | Alert | End  # a Position stands for the end of an epoch

_ERROR_LINES = 30
_MAX_ALERTS = 4
_ENDINGS = {
    "completed": ":white_check_mark: Completed",
    "preempted": ":double_vertical_bar: Preempted",
    "cancelled": ":black_square_for_stop: Cancelled",
    "failed": ":x: Failed",
}
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "\N{MODIFIER LETTER GRAVE ACCENT}"}


def compose(name: str, attempt: int, events: Sequence[Event], links: Mapping[str, Link]) -> str:
    """One message for a burst of events. Only the last checkpoint and epoch are shown."""
    lines = [f"Run {_code(name, 150)}" + (f", attempt {attempt}" if attempt > 1 else "")]
    saves = [event for event in events if isinstance(event, Checkpoint)]
    epochs = [event for event in events if isinstance(event, Position)]
    alerts = [event for event in events if isinstance(event, Alert)]
    shown = sorted(alerts, key=lambda alert: alert.level != "error")[:_MAX_ALERTS]
    room = 800 if isinstance(events[-1], End) else 2600
    for event in events:
        if isinstance(event, Start):
            lines.append(f"Resumed{_where(event.at)}" if event.resumed else "Started")
        elif isinstance(event, End):
            lines.append(_ending(event))
        elif saves and event is saves[-1]:
            what = "a checkpoint" if len(saves) == 1 else f"{len(saves)} checkpoints, the last"
            step = saves[-1].steps_completed
            at = saves[-1].at if step is None else saves[-1].at._replace(steps_completed=step)
            lines.append(f"Saved {what}{_where(at)}: {_code(saves[-1].uuid, 50)}")
        elif epochs and event is epochs[-1]:
            at = epochs[-1]
            lines.append(f"Completed epoch {int(at.epoch or 0)}{_where(at._replace(epoch=None))}")
        elif isinstance(event, Alert) and any(event is alert for alert in shown):
            text = ": ".join(part for part in (event.title, event.description) if part)
            lines.append(f"Alert ({event.level}){_where(event.at)}: {_escaped(text, room // len(shown))}")
    if len(alerts) > len(shown):
        lines.append(f"And {len(alerts) - len(shown)} more alerts")
    if links:
        lines.append(" | ".join(_link(name, link) for name, link in list(links.items())[:8]))
    return "\n".join(lines)


def _ending(end: End) -> str:
    head = _ENDINGS[end.outcome] + _where(end.at)
    if not end.reason:
        return head
    if end.outcome != "failed":
        return f"{head}: {_escaped(end.reason, 300)}"
    head += f": {_code(end.reason.splitlines()[0], 300)}"
    # Show the end of a traceback, or else the start of the message.
    details = (end.traceback or "").splitlines()[-_ERROR_LINES:] or end.reason.splitlines()[1:_ERROR_LINES]
    details = [_escaped(line, 300) for line in details]
    while sum(len(line) + 1 for line in details) > 1800:
        details.pop(0 if end.traceback else -1)
    return "\n".join([head, "```", *details, "```"]) if details else head


def _where(at: Position) -> str:
    parts = [
        None if at.steps_completed is None else f"step {at.steps_completed:,}",
        None if at.epoch is None else f"epoch {round(at.epoch, 2):g}",
        None if at.tokens is None else f"{at.tokens:,} tokens",
    ]
    return f" at {', '.join(filter(None, parts))}" if any(parts) else ""


def _link(name: str, link: Link) -> str:
    if link.url and link.url.startswith(("http://", "https://")):
        url = _escaped(link.url.replace("|", "%7C").replace(" ", "%20"), 1000)
        return f"<{url}|{_escaped(name, 40)}>"
    text = link.url or link.id
    return _escaped(name, 40) + (f" {_code(text, 100)}" if text else "")


def _code(text: str, limit: int) -> str:
    return f"`{_escaped(' '.join(text.split()), limit)}`"


def _escaped(text: str, limit: int) -> str:
    """At most about `limit` characters, and never cut inside an entity."""
    escaped = ""
    for character in text:
        piece = _ENTITIES.get(character, character)
        if len(escaped) + len(piece) > limit:
            return f"{escaped}\N{HORIZONTAL ELLIPSIS}"
        escaped += piece
    return escaped
