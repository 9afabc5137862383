"""Answers from a model on this machine."""

from collections.abc import Generator, Mapping
from pathlib import Path

from teachercache.generation.batching import Draft
from teachercache.generation.decoder import Decoder
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import REFUSED, Prompt, Reply
from teachercache.model.constraints import Constraint, token_bytes
from teachercache.model.finding import find_model
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint, weights_fingerprint
from teachercache.model.loading import check_fit
from teachercache.model.marks import ANSWER_STRENGTH, Mark
from teachercache.model.prefixes import SAMPLE_ROWS
from teachercache.model.teacher import load_to_generate
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.model.weights.placement import Placement
from teachercache.text.chat.messages import MalformedError, split_reasoning
from teachercache.text.task import Task

NO_CONTEXT_TOKENS = 4096  # the most in an answer of a model that states no context, such as Mamba
LEAST_LOGPROB = -9.0  # of a rival that is worth storing


class LocalModel:
    """Generates with a local model. Prompts are formatted as in `tc train`, using a run's own options for a run."""

    def __init__(self, model: str, config: GenerateConfig, results: str | Path, task: Task | None = None) -> None:
        source = find_model(model, results, config.revision, config.allow_pickle)
        given = config.model_dump(include={"chat_template", "template_var"})
        self._config = config
        self._task = task or Task()
        self._layout = layout_of(source, trained_options(source, **given))
        tokenizer = self._layout.tokenizer
        self._constraint = Constraint.of(task, self._layout)
        self._spellings = token_bytes(tokenizer) if task and config.temperature == 0 else None
        mark = Mark(config.mark) if config.mark else None
        vocab_size = source.config.get_text_config().vocab_size
        self._shifts = mark.shifts(token_bytes(tokenizer), vocab_size, ANSWER_STRENGTH) if mark else None
        self._model = load_to_generate(source, Placement(config.device, config.max_memory, config.precision))
        self._decoder: Decoder | None = None
        self.max_new_tokens = config.max_new_tokens
        self.settings = [weights_fingerprint(self._model), config_fingerprint(source.name, source.revision)]
        self.settings += [tokenizer_fingerprint(tokenizer), tokenizer.chat_template, self._layout.options.separator]
        self.settings += [str([self._layout.stop_ids, config.temperature, config.top_p, config.seed])]
        self.settings += [mark.fingerprint] if mark else []

    def answer(self, prompts: Mapping[int, Prompt]) -> Generator[tuple[int, Reply], None, None]:
        """Get ready at once, and give the replies as they are asked for."""
        # Laying every prompt out first finds a bad row before the work. The longest go first, so memory runs out early.
        order = sorted(prompts, key=lambda key: -len(self._draft(key, prompts[key]).prompt))
        if order and not self._decoder:
            sample = [self._draft(key, prompts[key]) for key in order[:: len(order) // SAMPLE_ROWS + 1]]
            fitting = [draft.prompt for draft in sample if draft.room > 0]
            self._decoder = Decoder(self._model, self._config, fitting, self._constraint, self._shifts, consume=True)
        return self._replies(prompts, order)

    def _replies(self, prompts: Mapping[int, Prompt], order: list[int]) -> Generator[tuple[int, Reply], None, None]:
        while order and self._decoder:
            drafts = [self._draft(key, prompts[key]) for key in order[: self._decoder.group]]
            del order[: len(drafts)]
            for draft in (draft for draft in drafts if draft.room <= 0):
                cause = f"its {len(draft.prompt):,} tokens fill the model's context of {self._layout.context:,}"
                fix = "Shorten the prompt, or a preset's with --document-words."
                yield draft.key, Reply("", "", REFUSED, refusal=f"{prompts[draft.key].place}: {cause}. {fix}")
            for draft in self._decoder.finish([draft for draft in drafts if draft.room > 0]):
                yield draft.key, self._reply(draft)

    def _draft(self, key: int, prompt: Prompt) -> Draft:
        try:
            ids = self._layout.prompt_ids(self._task.prompted(prompt.asked))
        except MalformedError as error:
            raise error.at(prompt.place, "Fix the row, or give another --chat-template") from None
        check_fit(self._model.config, "model", 0, max(ids))
        limit = self.max_new_tokens
        room = self._layout.context - len(ids) if self._layout.context else limit or NO_CONTEXT_TOKENS
        rivals: list[dict[int, float]] | None = [] if self._spellings else None
        return Draft(key, ids, min(room, limit or room), self._layout.stop_ids, limit is None, rivals)

    def _reply(self, draft: Draft) -> Reply:
        tokenizer = self._layout.tokenizer
        said = draft.tokens[:-1] if draft.finish_reason == "stop" else draft.tokens
        reasoning, text = split_reasoning(tokenizer.decode(said), tokenizer.decode(draft.prompt[-8:]))
        # Special tokens are dropped only now, since they may be what marks the reasoning.
        for token in set(said):
            spelt = tokenizer.decode([token])
            if not tokenizer.decode([token], skip_special_tokens=True) and "tool_call" not in spelt:
                reasoning = reasoning.replace(spelt, "")
                text = text.replace(spelt, "")
        logprobs = [self._spelt(step) for step in (draft.rivals or ())[: len(draft.tokens)]]
        return Reply(text, reasoning, draft.finish_reason, len(draft.tokens), logprobs=logprobs)

    def _spelt(self, rivals: dict[int, float]) -> dict[str, float]:
        spellings = self._spellings or []
        spelt: dict[str, float] = {}
        for token, logprob in rivals.items():
            if logprob > LEAST_LOGPROB and token < len(spellings):
                spelt.setdefault(spellings[token].decode("latin-1"), round(logprob, 3))
        return spelt
