"""The report of a prompt with images: each as the encoder got it, and what PyTorch says of the right ones."""

import base64
import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from context_bins.vision.tower import Tower
from parity.basis.rebased import basis_of
from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from parity.report.data import Report, ShownPicture
from parity.summary.texts import generation
from qnn_runner.chat import stop_ids
from qnn_runner.images import Look, encoder_of, processor_of
from qnn_runner.tokenizer import load_tokenizer

_MOST_PICTURES, _LONGEST_SIDE = 4, 320


def with_pictures(report: Report, look: Look) -> Report:
    spec, processor, shown = encoder_of(look.bundle).entry, processor_of(look.bundle), []
    for index, call in enumerate(look.calls[:_MOST_PICTURES]):
        if spec.name in call.inputs:
            fed = processor.seen(spec.decode(call.inputs[spec.name]))
            right = processor.seen(processor.pixels(look.pictures[index])) if look.pictures else None
            shown.append(ShownPicture(_png(fed), None if right is None else _png(right)))
    images = look.bundle.images
    return replace(report, pictures=shown, prompt_ids=images.as_text(report.prompt_ids) if images else [])


def _png(seen: Array) -> str:
    picture = Image.fromarray(np.rint(255 * np.nan_to_num(seen[0]).clip(0, 1)).astype(np.uint8).transpose(1, 2, 0))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def with_the_right_images(report: Report, look: Look, reference: Reference, tower: Tower) -> Report:
    """The shards are compared on the rows that they were fed. Where those are wrong, this is what that has cost."""
    images, wrong = reference.images, [each for each in report.findings if each.graph == "image"]
    can_be_told = look.pictures and reference.fits_in_memory and not basis_of(reference).hidden
    if not (images and wrong and can_be_told and report.generated.ids):
        return report
    processor, tokenizer = processor_of(look.bundle), load_tokenizer(look.bundle)
    with torch.no_grad():
        results = [tower(torch.from_numpy(processor.pixels(picture))) for picture in look.pictures]
    rows, *deepstack = (torch.cat(parts).numpy() for parts in zip(*results, strict=True))
    right = reference.seeing(replace(images, rows=rows, deepstack=deepstack))
    prompt, stops = report.prompt_ids, stop_ids(look.bundle, tokenizer)
    logits = (
        FreeRun(each).logits([*prompt, *report.generated.ids[:-1]])[len(prompt) - 1 :] for each in (right, reference)
    )
    cost = {"cost_kl": float(kl_divergence(*logits).mean())}
    return replace(
        report,
        findings=[
            replace(each, values={**each.values, **cost}) if each in wrong[:1] else each for each in report.findings
        ],
        reference=generation(FreeRun(right).greedy(prompt, len(report.generated.ids), stops), tokenizer, stops),
    )
