"""On-policy distillation in rounds: the student answers, the teacher is cached on those answers, the student trains.

python examples/on_policy.py TEACHER STUDENT PROMPTS [ROUNDS]

The student so learns where it goes wrong by itself, which fixed text cannot show. Each step resumes when run again.
"""

import sys
from pathlib import Path

from teachercache import CacheConfig, build_cache
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.generation import GenerateConfig, generate
from teachercache.train import TrainConfig, train

teacher, student, prompts = sys.argv[1:4]
work = Path("on-policy")

for number in range(int(sys.argv[4]) if sys.argv[4:] else 3):
    answers = work / f"answers-{number}.jsonl"
    cache = work / f"cache-{number}"
    generate(student, prompts, answers, GenerateConfig(temperature=1, max_new_tokens=64, seed=number))
    build_cache(answers, cache, CacheConfig(teacher=teacher, exact=True, attention=False))
    kl = evaluate(student, EvalConfig(from_cache=cache)).agreement["kl"]
    print(f"Round {number}: the KL on the student's own answers is {kl:.3f}")
    # The student's answers are no labels, so there is no cross-entropy. Reverse KL needs the exact cache.
    loss = {"divergence": "reverse", "alpha_ce": 0, "alpha_logits": 1}
    config = TrainConfig(from_cache=cache, student=student, pretrained=True, batch_size=4, dropout=0, **loss)
    student = train(config).model

print(f"The student is in {student}")
