"""Notes on what a host did beyond one prompt and one answer. None of it is a fault."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from context_bins.findings import Finding
from context_bins.system.words import counted, numbered
from parity.history.reading import ConversationView
from parity.history.timeline import Conversation
from qnn_runner.feeds import Step

_BY_LENGTH = "The host takes RoPE's short factors while the text is short, as transformers does."


def notes_on_the_host(conversations: Sequence[ConversationView]) -> Iterator[Finding]:
    steps_by_deed: dict[str, list[int]] = defaultdict(list)
    for sequence in conversations:
        conversation = sequence.conversation
        if sequence is not conversations[0] and not conversation.steps[0].start:
            steps_by_deed["starts again with an empty cache"].append(conversation.steps[0].index)
        for previous, step in zip((None, *conversation.steps), conversation.steps, strict=False):
            for deed in _deeds(conversation, previous, step):
                steps_by_deed[deed].append(step.index)
    for deed, steps in steps_by_deed.items():
        yield Finding(f"In {numbered('step', steps)}, the host {deed}.")
    if any(sequence.goes_by_length for sequence in conversations):
        yield Finding(_BY_LENGTH)


def _deeds(conversation: Conversation, previous: Step | None, step: Step) -> Iterator[str]:
    link, lineage = conversation.link(step), conversation.lineage
    if link.branches:
        yield "checks a tree of drafts"
    if previous is None:
        if conversation.loaded:
            yield f"starts from a cache that holds {counted(step.start, 'token')} already"
        return
    if link.parent < previous.tokens[-1]:
        if link.parent in previous.tokens and previous.start >= conversation.prompt_length:
            yield "drops some rows of the call before, as when a draft is rejected"
        else:
            yield f"goes back, and keeps the first {counted(lineage.depth_after(link.parent), 'token')}"
    if len(link.dropped) > len(lineage.following(link.parent).dropped):
        which = f"tokens after the first {link.dropped.start}" if link.dropped.start else "tokens"
        how = ", and turns the later keys back" if link.shifts else ""
        yield f"makes room in the cache: it drops the oldest {which}{how}"
