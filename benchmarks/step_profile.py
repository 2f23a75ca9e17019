"""Where a decode step's time goes on the GPU, and how much of the time the GPU is busy.

python benchmarks/step_profile.py CONFIG
"""

import itertools
import sys
from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from specframe import LLM, SamplingParams

STEPS = 40


def print_profile(llm: LLM, prompt: list[int]) -> None:
    params = SamplingParams(temperature=0, max_tokens=20 * STEPS, ignore_eos=True)
    llm.generate([prompt], params)
    stream = llm.stream(prompt, params)
    next(stream)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        list(itertools.islice(stream, STEPS))
    stream.close()
    on_device = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    spans = sorted((x.time_range.start, x.time_range.end, x.name[:70]) for x in on_device)
    spans = spans[len(spans) // 10 :]  # while the profiler starts, the host falls behind
    steps = sum(name == "_commit_kernel" for _, _, name in spans)
    # Kernels overlap under dependent launch, so each is charged what it adds to the busy time.
    added: Counter[str] = Counter()
    busy_until = spans[0][0]
    for start, end, name in spans:
        added.update({name: max(end - max(start, busy_until), 0)})
        busy_until = max(busy_until, end)
    total, launches = busy_until - spans[0][0], Counter(name for _, _, name in spans)
    print(f"{total / steps:.0f} us a step; the GPU is busy {added.total() / total:.1%} of the time")
    for name, microseconds in added.most_common(16):
        print(f"{microseconds / steps:8.1f} us {launches[name] / steps:6.1f} launches  {name}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_profile(LLM.from_config(sys.argv[1], max_num_seqs=1), list(range(100, 400)))
