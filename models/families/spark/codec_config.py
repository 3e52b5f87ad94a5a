"""BiCodec's config, from the two config.yaml files."""

from dataclasses import dataclass

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.layers.audio_codec import GeneratorSpec
from polystage.platforms.errors import PolystageError

FOLDER = "BiCodec"
LEVELS, DIGITS = 4, 6  # a voice's ids are numbers of six digits in base four
# What the checkpoint holds for training alone, and buffers that are computed here.
UNUSED = (
    r"^(postnet|mel_transformer)\.",
    r"^quantizer\.cluster_size$",
    r"^speaker_encoder\.speaker_encoder\.(pool|bn|linear)\.",
    r"\.num_batches_tracked$",
)


@dataclass(frozen=True)
class VocosSpec:
    inputs: int
    width: int
    inner: int
    layers: int
    resamplers: int
    outputs: int


@dataclass(frozen=True)
class MelSpec:
    sample_rate: int
    fft: int
    window: int
    hop: int
    bands: int
    lowest: float
    highest: float


@dataclass(frozen=True)
class BiCodecSpec:
    sample_rate: int
    levelled: bool  # whether a recording is brought to one loudness
    voice_samples: int  # what a recording is repeated or cut to, to find its voice
    mel: MelSpec
    encoder: VocosSpec
    prenet: VocosSpec
    generator: GeneratorSpec
    width: int  # of a frame and of the speaker vector
    codes: int
    code_width: int
    voice_tokens: int
    voice_width: int


def read_bicodec(source: Source) -> BiCodecSpec:
    audio, whole = _config(source), _config(source.within(FOLDER)).section("audio_tokenizer")
    quantizer, speaker, prenet = (whole.section(name) for name in ("quantizer", "speaker_encoder", "prenet"))
    generator, mel = _generator(whole.section("decoder")), _mel(whole.section("mel_params"))
    encoder, width = whole.section("encoder"), generator.inputs
    audio.expect("sample_rate", mel.sample_rate)
    audio.expect("latent_hop_length", generator.hop)
    quantizer.expect("input_dim", width)
    speaker.expect("input_dim", mel.bands)
    speaker.expect("out_dim", width)
    speaker.expect("fsq_levels", [LEVELS] * DIGITS)
    speaker.expect("fsq_num_quantizers", 1)
    encoder.expect("out_channels", width)
    prenet.expect("use_tanh_at_final", False)
    for key in ("input_channels", "out_channels", "condition_dim"):
        prenet.expect(key, width)
    return BiCodecSpec(
        sample_rate=mel.sample_rate,
        levelled=audio.flag("volume_normalize", True),
        voice_samples=int(mel.sample_rate * audio.number("ref_segment_duration")) // generator.hop * generator.hop,
        mel=mel,
        encoder=_vocos(encoder),
        prenet=_vocos(prenet),
        generator=generator,
        width=width,
        codes=quantizer.count("codebook_size"),
        code_width=quantizer.count("codebook_dim"),
        voice_tokens=speaker.count("token_num"),
        voice_width=speaker.count("latent_dim"),
    )


def _config(source: Source) -> Config:
    file = f"{source.subfolder}config.yaml"
    if (values := source.yaml("config.yaml")) is None:
        raise PolystageError(f"{source.name} has no {file}. Restore it from the model's source.")
    return Config(values, file=file)


def _vocos(config: Config) -> VocosSpec:
    ratios = config.get("sample_ratios", [1, 1])
    if not isinstance(ratios, list) or any(each != 1 for each in ratios):
        raise config.refuse("sample_ratios", "polystage implements only ratios of 1")
    sizes = ("input_channels", "vocos_dim", "vocos_intermediate_dim", "vocos_num_layers")
    inputs, width, inner, layers = map(config.count, sizes)
    return VocosSpec(inputs, width, inner, layers, len(ratios), config.count("out_channels"))


def _generator(config: Config) -> GeneratorSpec:
    strides, taps = tuple(config.items("rates", int)), tuple(config.items("kernel_sizes", int))
    if min(strides, default=0) < 1:
        raise config.refuse("rates", "must list positive whole numbers")
    if len(taps) != len(strides) or any(k < s or (k - s) % 2 for k, s in zip(taps, strides, strict=True)):
        raise config.refuse("kernel_sizes", "each must be its rate plus an even number")
    return GeneratorSpec(
        config.count("input_channel"), config.count("channels", least=2 ** len(strides)), strides, taps
    )


def _mel(config: Config) -> MelSpec:
    rate, fft, window, hop, bands = map(config.count, ("sample_rate", "n_fft", "win_length", "hop_length", "num_mels"))
    if window > fft:
        raise config.refuse("win_length", f"must be at most n_fft, {fft}")
    return MelSpec(rate, fft, window, hop, bands, config.count("mel_fmin", 0, 0), config.number("mel_fmax", rate // 2))
