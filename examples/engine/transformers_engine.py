"""Transformers' own `generate` behind Tandem's router. Each step asks it for one more token of every job."""

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedTokenizerFast

from tandem import Finished, FinishReason, Piece


class TransformersEngine:
    honours = frozenset({"max_tokens", "temperature", "top_k"})
    can_resume = False

    def setup(self, config):
        source = {"pretrained_model_name_or_path": config.model, "revision": config.revision or "main"}
        self.model = AutoModelForCausalLM.from_pretrained(**source, dtype=torch.float32, use_safetensors=True)
        self.tokenizer, self.jobs = PreTrainedTokenizerFast.from_pretrained(**source).backend_tokenizer, {}
        self.ends = torch.tensor(self.model.generation_config.eos_token_id)

    def add(self, job):
        self.jobs[job.id] = self.pieces(job, 1.0 if job.request.temperature is None else job.request.temperature)

    def abort(self, job_id):
        self.jobs.pop(job_id, None)

    def step(self):
        outputs = [next(pieces) for pieces in self.jobs.values()]
        self.jobs = {out.job_id: self.jobs[out.job_id] for out in outputs if not isinstance(out, Finished)}
        return outputs

    def pieces(self, job, temperature):
        ids, cache, decoder = torch.tensor([job.prompt]), DynamicCache(), DecodeStream(skip_special_tokens=True)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": job.request.top_k or 0}
        how = sampling if temperature > 1e-5 else {"do_sample": False}
        for left in reversed(range(job.max_tokens)):
            ids = self.model.generate(ids, attention_mask=ids >= 0, past_key_values=cache, max_new_tokens=1, **how)
            token = int(ids[0, -1])
            piece = job.id, decoder.step(self.tokenizer, token) or "", (token,)
            reason = FinishReason.STOP if token in self.ends else None if left else FinishReason.LENGTH
            yield Finished(*piece, reason=reason) if reason else Piece(*piece)
