"""All of SmolLM2-135M, unedited, as one step with a static cache, beside its float self."""

import argparse
import copy
import time
from pydoc_data.topics import topics

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import ethosc
from benchmarks.memory import PeakMemory
from ethosc.runtime import LoadedModel

NAME, CONTEXT, JUDGED = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ethos-u85-512")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--precision", default="int16")
    parser.add_argument("--weight-loss", type=float, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, num_hidden_layers=args.layers
    ).eval()
    cache = {"batch_size": 1, "max_cache_len": CONTEXT}
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )

    def steps(topic: str, count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        ids = tokenizer(" ".join(topics[topic].split()[30:130])).input_ids[:count]
        return [(torch.tensor([[token]]), torch.tensor([at])) for at, token in enumerate(ids)]

    calibration = steps("naming", CONTEXT)
    example = dict(zip(("input_ids", "cache_position"), calibration[0], strict=True))
    wrapped = TorchExportableModuleWithStaticCache(model, **cache).eval()
    program = torch.export.export(wrapped, (), example, strict=False)
    original, start = copy.deepcopy(program).module(), time.perf_counter()
    with PeakMemory() as peak:
        result = ethosc.compile(
            program, calibration, args.target, precision=args.precision,
            weight_loss=args.weight_loss,
        )  # fmt: skip
        pte = result.pte
    print(result.report)
    print(f"Compiled in {time.perf_counter() - start:.0f} s and {peak.mib:,} MiB.", flush=True)
    loaded, same = LoadedModel(pte), 0
    for ids, at in steps("exceptions", JUDGED):
        (logits,) = loaded.run([ids.numpy(), at.numpy()])
        same += int(logits.argmax()) == int(original(input_ids=ids, cache_position=at).argmax())
    print(f"The same next token as float on {same} of {JUDGED} steps of unseen text.")


if __name__ == "__main__":
    main()
