"""OpenVINO GenAI as a contender. It runs this file in an environment of its own, and answers a line with a line."""

import json
import sys
import time


def main(model: str, threads: str, draft: str = "") -> None:
    import openvino_genai as genai

    options = {"INFERENCE_NUM_THREADS": int(threads)}
    speculation = {"draft_model": genai.draft_model(draft, "CPU", **options)} if draft else {}
    pipeline = genai.LLMPipeline(model, "CPU", **options, **speculation)

    class Marks(genai.StreamerBase):
        def __init__(self) -> None:
            super().__init__()
            self.pieces: list[tuple[float, int]] = []

        def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
            self.pieces.append((time.perf_counter(), len(tokens) if isinstance(tokens, list) else 1))
            return genai.StreamingStatus.RUNNING

        def end(self) -> None:
            pass

    for line in sys.stdin:
        messages, tokens = json.loads(line)
        prompt = pipeline.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
        config, marks = genai.GenerationConfig(max_new_tokens=tokens, apply_chat_template=False), Marks()
        config.num_assistant_tokens = 3 if draft else 0
        pipeline.generate(prompt, config, marks)
        print(json.dumps(marks.pieces), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
