"""`swift sft` on SmolVLM, for the Python of an environment that has ms-swift.

ms-swift knows Idefics3, but not SmolVLM's tokens, so this registers them. Its flags pass through.
"""

from typing import Any

from swift.pipelines import sft_main
from swift.template import Template, TemplateMeta, register_template


class SmolVlm(Template):
    placeholder_tokens = ["<image>"]  # noqa: RUF012

    def _encode(self, inputs: Any) -> dict[str, Any]:
        encoded = super()._encode(inputs)
        image = self.processor(
            text="<image>", images=inputs.images, do_image_splitting=False, return_tensors="pt"
        )
        ids, at = image["input_ids"][0].tolist(), encoded["input_ids"].index(self._image_id)
        encoded["input_ids"][at : at + 1] = ids
        encoded["labels"][at : at + 1] = [-100] * len(ids)
        return encoded | {"pixel_values": image["pixel_values"]}

    @property
    def _image_id(self) -> int:
        return self.tokenizer.convert_tokens_to_ids("<image>")


if __name__ == "__main__":
    end = "<end_of_utterance>"
    turns = (["<|im_start|>"], [f"User:{{{{QUERY}}}}{end}\nAssistant:"], [f"{end}\n"], [end])
    register_template(TemplateMeta("smolvlm", *turns, template_cls=SmolVlm))
    sft_main()
