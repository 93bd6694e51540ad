"""Masked language models: any that transformers has, and the base of those that can be packed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForMaskedLM

from vlmcore.data.chat import PLAIN_TEMPLATE
from vlmcore.kernels.attention import Packed
from vlmcore.models.base import Model
from vlmcore.models.modules.attention import use_packed_attention
from vlmcore.models.modules.head import ChunkedHead
from vlmcore.models.route import Route
from vlmcore.models.source import Source
from vlmcore.models.templates import chosen_template


@dataclass(frozen=True)
class MaskedPack:
    """Sequences end to end, with mask tokens in place."""

    input_ids: Tensor  # [tokens]
    lengths: Sequence[int]
    masked: Tensor  # [targets], positions in `input_ids`
    targets: Tensor  # [targets], the true tokens there


class MaskedModel(Model):
    """Any masked language model. It runs in padded batches, since nothing more is known of it."""

    auto_class = AutoModelForMaskedLM
    route = Route(general=True, rows="padded", why=["its family is not known to pack"])

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        head = network.get_output_embeddings()
        self._chunked = type(head) is nn.Linear and self._head_comes_last(head)
        if self._chunked:
            path = next(name for name, module in network.named_modules() if module is head)
            network.set_submodule(path, ChunkedHead(head))

    @staticmethod
    def length_limit(config: Any) -> int | None:
        limit = getattr(config, "max_position_embeddings", None)
        # RoBERTa and its kin number positions from after the padding id.
        offset = config.model_type in _POSITIONS_AFTER_PADDING and config.pad_token_id + 1
        return limit and limit - offset

    @classmethod
    def template_of(cls, source: Source, tokenizer: Any) -> str:
        own = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        return chosen_template(own, source.chat)

    @classmethod
    def write_processor(cls, source: Source, folder: Path) -> None:
        super().write_processor(source, folder)
        if source.chat:
            template = cls.template_of(source, cls.read_tokenizer(source))
            (folder / "chat_template.jinja").write_text(template, "utf-8")

    def log_probs(self, pack: MaskedPack) -> Tensor:
        return self.scores(pack)[0]

    def scores(self, pack: MaskedPack) -> tuple[Tensor, Tensor]:
        """Each target's float32 log-probability, and whether it is the likeliest token."""
        targets = pack.targets.to(self.device, non_blocking=True)
        if not self._chunked:
            logits = self.logits(pack).float()
            entropy = nn.functional.cross_entropy(logits, targets, reduction="none")
            return -entropy, logits.argmax(-1) == targets
        head = self.network.get_output_embeddings()
        # The hooks turn the stock forward pass's last step into the chunked one.
        with (
            head.register_forward_pre_hook(lambda _, args: (args[0][0], targets)),
            head.register_forward_hook(lambda _, args, output: torch.stack(output)[None]),
        ):
            log_probs, is_top = self.logits(pack)
        return log_probs, is_top.bool()

    def logits(self, pack: MaskedPack) -> Tensor:
        """[targets, vocabulary]. The head runs at the masked positions only."""
        rows = pack.input_ids.split(list(pack.lengths))
        padding = self.network.config.pad_token_id or 0
        input_ids = pad_sequence(list(rows), batch_first=True, padding_value=padding)
        real = torch.arange(input_ids.shape[1]) < torch.tensor(pack.lengths)[:, None]
        masked = real.flatten().nonzero()[pack.masked, 0].to(self.device)

        def keep_masked(_: nn.Module, args: Any, output: Any) -> Any:
            output[next(iter(output))] = output[0].flatten(0, 1)[masked][None]
            return output

        with self.network.base_model.register_forward_hook(keep_masked):
            inputs = {"input_ids": input_ids, "attention_mask": real.long()}
            return self.network(**{k: v.to(self.device) for k, v in inputs.items()}).logits[0]

    def _head_comes_last(self, head: nn.Linear) -> bool:
        """Some models add a bias after their output layer, or only borrow its weight."""
        if head.weight.is_meta:
            return False
        outputs = []
        with torch.no_grad(), head.register_forward_hook(lambda _, args, out: outputs.append(out)):
            probe = torch.ones(1, 8, dtype=torch.long, device=head.weight.device)
            logits = self.network(input_ids=probe, attention_mask=probe).logits
        return any(output is logits for output in outputs)


_POSITIONS_AFTER_PADDING = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert"),
    *("data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "xmod"),
}


class PackedMaskedModel(MaskedModel):
    """A family whose positions are rotary, and whose attention can be replaced."""

    route = Route()
    shift: ClassVar[int] = 0  # how many places before a token it is predicted

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        use_packed_attention(network.config)

    def scores(self, pack: MaskedPack) -> tuple[Tensor, Tensor]:
        targets = pack.targets.to(self.device, non_blocking=True)
        return self.network.get_output_embeddings()(self._states(pack), targets)

    def logits(self, pack: MaskedPack) -> Tensor:
        return self.network.get_output_embeddings()(self._states(pack))

    @classmethod
    def write_own_config(cls, network: Any, source: Source, folder: Path) -> None:
        """For a family that is loaded as another, and must be written back as it came."""
        config = source.raw_config
        config["dtype" if "dtype" in config else "torch_dtype"] = str(network.dtype).split(".")[1]
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    @classmethod
    def generation_config(cls, source: Source, max_new_tokens: int) -> dict[str, Any]:
        """The code that comes with Dream reads its special tokens there."""
        names = (f"{name}_token_id" for name in ("bos", "eos", "pad", "mask"))
        found = {name: source.raw_config.get(name) for name in names}
        return found if "auto_map" in source.raw_config else {}

    def before_head(self, states: Tensor) -> Tensor:
        return states

    def _states(self, pack: MaskedPack) -> Tensor:
        device = self.device
        positions = torch.cat([torch.arange(length) for length in pack.lengths])
        states = self.network.base_model(
            input_ids=pack.input_ids.to(device, non_blocking=True)[None],
            position_ids=positions.to(device, non_blocking=True)[None],
            pack_attention=Packed.of(pack.lengths, causal=False, device=device),
        ).last_hidden_state
        return self.before_head(states[0, (pack.masked - self.shift).to(device, non_blocking=True)])

    def _head_comes_last(self, head: nn.Linear) -> bool:
        return True
