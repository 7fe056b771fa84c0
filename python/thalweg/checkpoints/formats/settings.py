"""Checks that several folders are of one model, by what their own library would load from them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from thalweg.checkpoints.formats.as_loaded import Config, as_loaded, library_of
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError
from thalweg.checkpoints.formats.folder import config_of, places_in, read_json
from thalweg.checkpoints.formats.vocabulary import vocabulary_differences

_HARMLESS = re.compile(
    r"_.*|.*(_version|drop(out)?(_\w+)?|dtype|_token_ids?|_path|_implementation|_loss\w*)|.*drop_path.*"
    r"|architectures|auto_map(ping)?|use_cache|gradient_checkpointing|initializer_.*|init_(\w*std|\w*weights)|problem_type|num_labels"
    r"|label2id|finetuning_task|task_.*|output_(attentions|hidden_states|past|scores|router_logits)|return_dict.*|torchscript|use_bfloat16|pruned_heads"
    r"|(max|min)_(length|new_tokens|position_embeddings)|num_beam.*|do_sample|temperature|top_[kp]|early_stopping"
    r"|no_repeat_.*|.*suppress_tokens|forced_.*|mask_(time|feature)_.*|apply_spec_augment|sample_size|pretraining_tp"
    r"|inference_mode|revision|target_modules|modules_to_save|tokenizer_class|prefix|chunk_size_feed_forward"
    r"|.*processor_(class|type)|feature_extractor_type|(crop_)?size|requires_safety_checker|steps_offset"
    r"|timestep_spacing|clip_sample.*|set_alpha_to_one|skip_prk_steps|use_\w+_sigmas|solver_.*|algorithm_type"
    r"|stage_names|out_features|(length|repetition|diversity)_penalty|variance_type"
    r"|layers_(to_transform|pattern)|exclude_modules"
)
LORA_SCALE = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_BESIDE = "model_index.json", "scheduler_config.json", "preprocessor_config.json", "sentence_bert_config.json"
"""The settings of a pipeline's parts that have no weights."""
_POOLING = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def check_settings(checkpoints: Sequence[Checkpoint], *, but_scale: bool = False) -> None:
    """Those of one set of weights. `but_scale` lets LoRA's ranks and alphas differ."""
    configs = [(one.label, config_of(one.part)) for one in checkpoints if one.folder is not None]
    left_out = LORA_SCALE if but_scale else ()
    _check_alike([(label, {k: v for k, v in own.items() if k not in left_out}) for label, own in configs])


def check_folders(folders: Sequence[Path]) -> None:
    """All else that gives the weights their meaning: vocabularies, and the other parts of a pipeline."""
    if len(folders) < 2:
        return
    for one, other, difference in vocabulary_differences(folders):
        _refuse(str(one), str(other), difference)
    for place in places_in(folders[-1]):
        for name in (*_BESIDE, *(["config.json"] if place.name.endswith("Pooling") else [])):
            files = [(str(folder / place / name), read_json(folder / place / name)) for folder in folders]
            _check_alike([(label, _settings(own)) for label, own in files if isinstance(own, dict)])


def _settings(config: Config) -> Config:
    """A pipeline's index also lists its parts' classes, and pooling has had two spellings."""
    old = [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
    ]
    modes = config.get("pooling_mode") or [_POOLING.get(mode, mode.removesuffix("_tokens")) for mode in old]
    own = {key: value for key, value in config.items() if not _is_a_class(value)}
    return own | ({"pooling_mode": [modes] if isinstance(modes, str) else modes} if modes else {})


def _is_a_class(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(one, str | None) for one in value)


def _check_alike(configs: Sequence[tuple[str, Config]]) -> None:
    distinct: list[tuple[str, Config]] = []
    for label, config in configs:
        if config and all(config != earlier for _, earlier in distinct):
            for earlier_label, earlier in distinct:
                for difference in _differences_as_loaded(earlier, config):
                    _refuse(earlier_label, label, difference)
            distinct.append((label, config))


def _differences_as_loaded(one: Config, other: Config) -> Iterator[str]:
    """The library takes seconds to import, so it is asked only about files that differ."""
    library = library_of(one) or library_of(other)
    if not any(_differences(one, other, strict=True)):
        return
    if (a := as_loaded(one)) is not None and (b := as_loaded(other)) is not None:
        yield from _differences(a, b, strict=False)
        return
    yield from _differences(one, other, strict=False)
    for difference in _differences(one, other, strict=True) if library else ():
        yield f"{difference}, and {library} cannot load them here to say whether that is the same"


def _refuse(one: str, other: str, difference: str) -> None:
    raise CheckpointError(
        f"{one} and {other} are not of one model: {difference}. "
        "If that does not matter, name their weight files and not the folders"
    )


def _differences(one: Config, other: Config, *, strict: bool, within: str = "") -> Iterator[str]:
    """Unless it is `strict`, only where both state the setting."""
    for key in (key for key in one | other if strict or (key in one and key in other)):
        if (a := one.get(key)) == (b := other.get(key)):
            continue
        shifts_positions = (
            key == "pad_token_id" and "type_vocab_size" in one and None not in (a, b)
        )  # As in RoBERTa.
        if (
            (_HARMLESS.fullmatch(key) and not shifts_positions)
            or {str(a), str(b)} == {"silu", "swish"}
            or (key == "id2label" and not (_are_named(a) and _are_named(b)))
        ):
            continue
        if isinstance(a, dict) and isinstance(b, dict) and key not in LORA_SCALE:
            yield from _differences(a, b, strict=strict or key.startswith("rope_"), within=f"{within}{key}.")
        else:
            yield f"{within}{key} is {a!r:.60} and {b!r:.60}"


def _are_named(labels: object) -> bool:
    return isinstance(labels, dict) and not all(
        re.fullmatch(r"LABEL_\d+", str(label)) for label in labels.values()
    )
