"""The tags of latent reasoning, as Monet's rows and answers have them."""

import re

LATENT, LATENT_START, LATENT_END = "<abs_vis_token_pad>", "<abs_vis_token>", "</abs_vis_token>"
OBSERVATION_START, OBSERVATION_END = "<observation>", "</observation>"
MARK = LATENT_START + LATENT_END
TAG = re.compile(rf"({LATENT_START}\s*{LATENT_END}|</?abs_vis_token>|</?observation>)")


def without_tags(text: str) -> str:
    return TAG.sub("", text)
