"""Somebody's app for a tiny Qwen3-VL, which shares no code with the product, and that model in AI Hub's layout."""

import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from PIL import Image, ImageOps

from tests.support.hybrids import HybridApp
from tests.support.vision import DEVIATION, END, IMAGE, MEAN, START, WIDE

DOWN, ACROSS = WIDE[1] // 8, WIDE[0] // 8
ROWS = DOWN * ACROSS
PROMPT = [1, 40, 41, START, *[IMAGE] * ROWS, END, 50, 51, 52, 53, 54, 55]  # the image ends inside the second chunk
INTERLEAVED, SECTIONS = [0, 1, 2, 0, 1, 2, 0, 1], [0, 0, 0, 1, 1, 1, 2, 2]


def _same(values):
    return values


def stretched(picture):
    return picture.resize(WIDE, Image.BICUBIC)


def normalized(levels):
    return (levels / 255 - MEAN) / DEVIATION


@dataclass
class VisionApp(HybridApp):
    """With no habit given it is healthy."""

    resize: object = stretched
    normalize: object = normalized  # of [height, width, colours]
    order: str = "YXyxcfvu"
    place: object = _same  # of the image row at each token, or -1
    prompt: object = _same
    axes: object = None  # of the time, row and column of each token, and its count
    deepstack_from: object = _same  # the call's first image row
    has_deepstack: bool = True

    def look(self, picture):
        levels = np.asarray(self.resize(picture), np.float64)
        split = np.stack([self.normalize(levels)] * 2).reshape(2, DOWN, 2, 4, ACROSS, 2, 4, 3)
        encoder = onnxruntime.InferenceSession(self.bundle / "vision_encoder.onnx")
        places = np.indices((DOWN, ACROSS, 2, 2)).reshape(4, -1)
        angles = (2 * places[:2] + places[2:]).T[:, :, None] * 1e4 ** -(np.arange(4) / 4)
        every = {"pixel_values": np.einsum(f"fYyvXxuc->{self.order}", split), "full_attention_mask": np.zeros((96, 96))}
        every |= {"position_ids_cos": np.cos(angles), "position_ids_sin": np.sin(angles)}
        fed = {each.name: every[each.name].astype(np.float32).reshape(each.shape) for each in encoder.get_inputs()}
        self.encoded = (
            fed,
            dict(zip([each.name for each in encoder.get_outputs()], encoder.run(None, fed), strict=True)),
        )

    def answer(self, picture, count=4):
        self.look(picture)
        is_image = np.array(PROMPT) == IMAGE
        self.image_rows = np.pad(
            self.place(np.where(is_image, np.cumsum(is_image) - 1, -1)), (0, 64), constant_values=-1
        )
        return self.generate(self.prompt(PROMPT), count)

    def _table(self):
        table = {"file": "embedding_weights.raw", "dtype": "float32", "encoding": None}
        if (self.bundle / "bundle.json").exists():
            [table] = json.loads((self.bundle / "bundle.json").read_text())["settings"]["tables"]
        rows, encoding = np.fromfile(self.bundle / table["file"], table["dtype"]).reshape(-1, 64), table["encoding"]
        return (rows.astype(np.float32) - encoding["zero_point"]) * np.float32(encoding["scale"]) if encoding else rows

    def _input(self, part, name, stream, positions, rows):
        shape, given = part.inputs[name].shape, self.encoded[1]
        own = np.full(len(positions), -1)
        own[rows] = self.image_rows[self.tokens : self.tokens + len(rows)]
        if name == "inputs_embeds":
            return np.where(own[:, None] >= 0, given["image_features"][own], self._table()[stream.astype(int)])
        if name == "visual_pos_masks":
            return own >= 0
        if name.startswith("deepstack"):
            values, first = np.zeros(shape[-2:]), own[own >= 0].min(initial=ROWS)
            taken = given[name][(own[own >= 0] - first + self.deepstack_from(first)) % ROWS] * self.has_deepstack
            values[np.arange(len(taken)) if "visual_pos_masks" in part.inputs else own >= 0] = taken
            return values
        if name.startswith("position_ids"):
            angles = self._positions(positions.astype(int)) * 100.0 ** -(np.arange(8) / 8)
            return np.cos(angles) if name.endswith("cos") else np.sin(angles)
        return super()._input(part, name, stream, positions, rows)

    def _positions(self, counts):
        first = int(np.argmax(self.image_rows >= 0)) if (self.image_rows >= 0).any() else len(self.image_rows)
        row = counts - first
        inside, after = (row >= 0) & (row < ROWS), row >= ROWS
        time = np.where(inside, first, counts - after * (ROWS - ACROSS))
        three = np.stack([time, time + inside * (row // ACROSS), time + inside * (row % ACROSS)], axis=1)
        return self.axes(three, counts[:, None]) if self.axes else three[:, INTERLEAVED]

    def write(self, folder, without="$^"):
        for side, tensors in zip(("in", "out"), self.encoded, strict=True):
            for name in (name for name in tensors if not re.search(without, f"encoder/{side}")):
                (place := folder / "step_0000" / "shard_0" / side).mkdir(parents=True, exist_ok=True)
                tensors[name].tofile(place / f"{name}.raw")
        return super().write(folder, without)


def _resized(kind):
    return {"resize": lambda picture: picture.resize(WIDE, kind)}


HEALTHY_APPS = {
    "plain": {},
    "bilinear": _resized(Image.BILINEAR),
    "nearest": _resized(Image.NEAREST),
    "Lanczos, by way of half the size": {"resize": lambda picture: picture.reduce(2).resize(WIDE, Image.LANCZOS)},
    "crops": {"resize": lambda picture: ImageOps.fit(picture, WIDE)},
    "pads": {"resize": lambda picture: ImageOps.pad(picture, WIDE)},
    "normalizes in fp16": {"normalize": lambda levels: normalized(levels).astype(np.float16)},
    "pads its chunks on the left": {"pads_left": True},
    "offsets all positions": {"axes": lambda three, _: three[:, INTERLEAVED] + 7},
}
# The habits, the causes, and the first wrong step and tensor.
_PIXELS, _ROWS, _COS, _DEEPSTACK = "pixel_values", "inputs_embeds", "position_ids_cos", "deepstack_visual_embeds_0"
HOST_FAULTS = {
    "BGR": ({"normalize": lambda levels: normalized(levels[..., ::-1])}, ["pixels-bgr"], 0, _PIXELS),
    "BGR afterwards": ({"normalize": lambda levels: normalized(levels)[..., ::-1]}, ["pixels-bgr"], 0, _PIXELS),
    "another mean": ({"normalize": lambda levels: (levels / 255 - 0.5) / 0.5}, ["pixels-normalization"], 0, _PIXELS),
    "no mean": ({"normalize": lambda levels: levels / 255 / DEVIATION}, ["pixels-normalization"], 0, _PIXELS),
    "levels": ({"normalize": lambda levels: normalized(255 * levels)}, ["pixels-normalization"], 0, _PIXELS),
    "BGR, from 0 to 1": (
        {"normalize": lambda levels: levels[..., ::-1] / 255},
        ["pixels-bgr", "pixels-normalization"],
        0,
        _PIXELS,
    ),
    "channels last": ({"order": "YXyxfvuc"}, ["pixels-layout"], 0, _PIXELS),
    "frames first": ({"order": "YXyxfcvu"}, ["pixels-layout"], 0, _PIXELS),
    "patches by rows": ({"order": "YyXxcfvu"}, ["patch-order"], 0, _PIXELS),
    "patches by columns": ({"order": "XxYycfvu"}, ["patch-order"], 0, _PIXELS),
    "ignores EXIF": (
        {"resize": lambda picture: stretched(picture.rotate(90, expand=True))},
        ["picture-turned"],
        0,
        _PIXELS,
    ),
    "rows one early": ({"place": lambda rows: np.roll(rows, -1)}, ["image-rows"], 1, _ROWS),
    "rows one late": ({"place": lambda rows: np.roll(rows, 1)}, ["image-rows"], 0, _ROWS),
    "no rows": ({"place": lambda rows: rows * 0 - 1}, ["image-rows"], 0, _ROWS),
    "rows start again": ({"place": lambda rows: np.where(rows >= 12, rows - 12, rows)}, ["image-rows"], 1, _ROWS),
    "rows before the text": (
        {"place": lambda rows: np.roll(rows, -4), "prompt": lambda ids: sorted(ids, key=lambda token: token != IMAGE)},
        ["image-rows"],
        1,
        _ROWS,
    ),
    "one axis": ({"axes": lambda _, counts: counts}, ["position-axes"], 0, _COS),
    "time alone": ({"axes": lambda three, _: three[:, :1]}, ["position-axes"], 0, _COS),
    "sections": ({"axes": lambda three, _: three[:, SECTIONS]}, ["position-axes"], 0, _COS),
    "decodes from the count": (
        {"axes": lambda three, counts: counts if len(counts) == 1 else three[:, INTERLEAVED]},
        ["position-after-image"],
        3,
        _COS,
    ),
    "decodes one too far": (
        {"axes": lambda three, counts: three[:, INTERLEAVED] + (len(counts) == 1)},
        ["position-offset"],
        3,
        _COS,
    ),
    "deepstack starts again": ({"deepstack_from": lambda _: 0}, ["deepstack-offset"], 1, _DEEPSTACK),
    "no deepstack": ({"has_deepstack": False}, ["deepstack-missing"], 0, _DEEPSTACK),
}


# --- AI Hub's layout ---


class _HubEncoder(torch.nn.Module):
    """The tables and the mask are inputs."""

    def __init__(self, visual):
        super().__init__()
        self.visual, self.grid = visual, torch.tensor([[1, 2 * DOWN, 2 * ACROSS]])
        keep = visual.blocks[0].register_forward_pre_hook(lambda _, given: setattr(self, "places", given[0].detach()))
        visual(torch.zeros(4 * ROWS, 96), self.grid)
        keep.remove()

    def forward(self, pixels, cos, sin, mask):
        visual, deepstack = self.visual, []
        hidden = pixels @ visual.patch_embed.proj.weight.flatten(1).T + self.places
        for index, block in enumerate(visual.blocks):
            query, key, value = block.attn.qkv(block.norm1(hidden)).reshape(len(hidden), 3, 2, -1).permute(1, 2, 0, 3)
            query, key = (
                torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)
                for first, second in (query.chunk(2, dim=-1), key.chunk(2, dim=-1))
            )
            mixed = (query @ key.mT * block.attn.scaling + mask).softmax(dim=-1) @ value
            hidden = hidden + block.attn.proj(mixed.transpose(0, 1).flatten(1))
            hidden = hidden + block.mlp(block.norm2(hidden))
            if index in visual.deepstack_visual_indexes:
                deepstack.append(visual.deepstack_merger_list[len(deepstack)](hidden))
        return visual.merger(hidden), *deepstack


def in_hubs_layout(model, bundle, out):
    """Loose files with metadata.json. The shards are our float ones, with a flag for the image's rows."""
    shutil.copytree(bundle, out, ignore=shutil.ignore_patterns("vision_encoder.*", "*_config.json", "token*"))
    sizes = {"image_width": WIDE[0], "image_height": WIDE[1]}
    (out / "metadata.json").write_text(json.dumps({"genie": {"vision_preprocessing": sizes}}))
    torch.onnx.export(
        _HubEncoder(model.model.visual).eval(),
        (
            torch.zeros(4 * ROWS, 96),
            torch.zeros(4 * ROWS, 8),
            torch.ones(4 * ROWS, 8),
            torch.zeros(1, 4 * ROWS, 4 * ROWS),
        ),
        out / "vision_encoder.onnx",
        input_names=["pixel_values", "position_ids_cos", "position_ids_sin", "full_attention_mask"],
        output_names=["image_features", "deepstack_visual_embeds_0", "deepstack_visual_embeds_1"],
        verbose=False,
    )
    for path in out.glob("*_1_of_2.onnx"):
        onnx.save(_with_flags(onnx.load(path, load_external_data=False)), path)
    (out / "bundle.json").unlink()
    return out


def _with_flags(model):
    """It adds `embeds[cumsum(mask) - 1] * mask`."""
    graph = model.graph
    width = graph.input[0].type.tensor_type.shape.dim[1].dim_value
    graph.input.append(helper.make_tensor_value_info("visual_pos_masks", onnx.TensorProto.BOOL, [1, width]))
    graph.initializer.extend(
        numpy_helper.from_array(np.array(number), name) for name, number in (("one", 1), ("last", [2]))
    )
    nodes = [
        helper.make_node("Cast", ["visual_pos_masks"], ["flags"], to=onnx.TensorProto.INT64),
        helper.make_node("CumSum", ["flags", "one"], ["counts"]),
        helper.make_node("Sub", ["counts", "one"], ["indices"]),
        helper.make_node("Cast", ["flags"], ["factors"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["factors", "last"], ["column"]),
    ]
    for value in (each for each in graph.input if each.name.startswith("deepstack")):
        value.CopyFrom(helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, [ROWS, 64]))
        for node in (node for node in graph.node if value.name in node.input):
            node.input[1] = f"{value.name}/added"
        nodes.append(helper.make_node("Gather", [value.name, "indices"], [f"{value.name}/rows"]))
        nodes.append(helper.make_node("Mul", [f"{value.name}/rows", "column"], [f"{value.name}/added"]))
    nodes += graph.node
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model
