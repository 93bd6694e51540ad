"""Rows in Monet's format, and the method in its published style on a stock model."""

import re

import PIL.Image
import torch
from torch.nn.functional import cosine_similarity, cross_entropy

from tests.support.runs import write_rows
from tests.support.vision import turn, write_pictures

MARK = "<abs_vis_token></abs_vis_token>"
LATENT_SIZE = 3
STAGES = ("stage1", "stage2", "stage3")


def seen(text):
    return f"<observation>{text}</observation>"


def row(question, *answer):
    return {"metadata": {}, "data": [turn("user", *question), turn("assistant", *answer)]}


def monet_rows():
    """They differ in length and in their number of blocks. The last starts with its block."""
    return [
        row((0, "What is it?"), f"I look. {MARK}", 1, f"It is {seen('a red cat')}. \\boxed{{cat}}"),
        row(
            ("Compare the two.", 1),
            *(f"First {MARK}", 2, f"{seen('a dog')} and then {MARK}", 0),
            f" I see {seen('the tall green tree')}, {seen('a fish')}. \\boxed{{dog}}",
        ),
        row((2, 0, "Which?"), MARK, 1, f"{seen('a stone')} \\boxed{{stone}}"),
    ]


def monet_settings(folder, model, rows=None):
    write_pictures(folder)
    train = write_rows(folder / "train.jsonl", monet_rows() if rows is None else rows)
    return {
        "recipe": "monet",
        "model": {"path": str(model), "dtype": "float32"},
        "data": {"train": str(train)},
        "store": {"path": str(folder / "store")},
        "train": {"global_batch": 2, "learning_rate": 1e-3, "warmup_steps": 0, "epochs": 1},
        "monet": {"latent_size": LATENT_SIZE, "max_new_tokens": 12},
    }


class PlainRow:
    """One row through the stock processor, with all else found by searching its token ids."""

    def __init__(self, processing, folder, record, images, latents):
        processor, (question, answer) = processing.processor, record["data"]
        block = f"<abs_vis_token>{'<abs_vis_token_pad>' * LATENT_SIZE}</abs_vis_token>"
        text = "".join(part.get("text", "") for part in answer["content"])
        text = text.replace(MARK, processing.image_markup * images + block * latents)
        parts = question["content"] + answer["content"] * images
        pictures = [PIL.Image.open(folder / part["image"]) for part in parts if "image" in part]
        said = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        whole = processor.apply_chat_template([question, said], tokenize=False).rstrip()
        self.inputs = processor(text=[whole], images=[pictures], return_tensors="pt")
        self.ids = self.inputs["input_ids"][0]
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        asked = pictures[: sum("image" in part for part in question["content"])]
        start = processor(text=[prompt], images=[asked], return_tensors="pt")["input_ids"].shape[1]
        names = processor.tokenizer.convert_ids_to_tokens(self.ids.tolist())
        self.pads, self.observed, self.weighed, self.helpers = [], [], {}, []
        self.blocks, inside, own = [], False, []
        for index, name in list(enumerate(names))[start:]:
            inside = name == "<observation>" or (inside and name != "</observation>")
            if self.ids[index] == processing.image_id:
                own.append(index)
            elif name == "<abs_vis_token_pad>":
                self.pads.append(index)
            elif not re.search("vision_|fake_token|-img>|<row_|observation>|</abs_vis|^Ċ", name):
                self.weighed[index] = inside
                if own:
                    self.helpers, own = [*self.helpers, own], []
            if inside:
                self.observed.append(index)

    def mask(self):
        """A helper image is seen by itself and by its own pads."""
        visible = torch.ones(len(self.ids), len(self.ids), dtype=torch.bool).tril()
        for number, image in enumerate(self.helpers if self.pads else ()):
            allowed = image + self.pads[number * LATENT_SIZE : (number + 1) * LATENT_SIZE]
            for query in set(range(len(self.ids))) - set(allowed):
                visible[query, image] = False
        return visible[None, None]

    def forward(self, network, latents):
        def with_latents(_module, _args, embeds):
            return embeds.index_copy(1, torch.tensor(self.pads, dtype=torch.long), latents[None])

        inputs = {**self.inputs, "attention_mask": self.mask()}
        if "image_grid_thw" in inputs:
            kept = {name: inputs[name] for name in ("mm_token_type_ids", "image_grid_thw")}
            inputs["position_ids"] = network.model.get_rope_index(self.ids[None], **kept)[0]
        with network.get_input_embeddings().register_forward_hook(with_latents):
            output = network(**inputs, output_hidden_states=True, use_cache=False)
        return output.logits[0], torch.cat(output.hidden_states)

    def roll_out(self, network):
        """The source states h, each with its graph. What is fed back carries no gradient."""
        latents, sources = torch.zeros(len(self.pads), network.lm_head.in_features), []
        for number, pad in enumerate(self.pads):
            sources.append(self.forward(network, latents)[1][-1, pad - 1])
            latents = latents.clone()
            latents[number] = sources[-1].detach()
        return torch.stack(sources) if sources else latents

    def losses(self, network, latents, emphasis, teacher=None, at=()):
        logits, states = self.forward(network, latents)
        targets = torch.tensor(list(self.weighed))
        weights = torch.tensor([emphasis if inside else 1.0 for inside in self.weighed.values()])
        each = cross_entropy(logits[targets - 1], self.ids[targets], reduction="none")
        ce = (each * weights).sum() / weights.sum()
        return ce, teacher is not None and 1 - cosine_similarity(states[:, at], teacher, -1).mean()
