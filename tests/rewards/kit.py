from clusterctl.rewards.base import Completion


def totals(scorer, prompts, responses, answers):
    completions = [Completion(*sample) for sample in zip(prompts, responses, answers, strict=True)]
    return [grade.total for grade in scorer.grade(completions)]
