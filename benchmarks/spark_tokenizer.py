"""A stand-in for Spark's tokenizer: a token for each byte of text, and the real names for everything else."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_PARTS = ("content", "style_label", "acoustic_token", "global_token", "semantic_token")
NAMES = [f"bicodec_global_{code}" for code in range(4096)] + [f"bicodec_semantic_{code}" for code in range(8192)]
NAMES += [f"{end}_{part}" for part in _PARTS for end in ("start", "end")] + ["task_tts", "task_controllable_tts"]
NAMES += [f"{kind}_{level}" for kind in ("pitch_label", "speed_label", "pitch_value") for level in range(5)]
NAMES += ["gender_0", "gender_1", "im_end"]
SIZE = 256 + len(NAMES)  # the end token is the last


def write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([f"<|{name}|>" for name in NAMES])
    core.save(str(folder / "tokenizer.json"))
