"""After a failure, a job with GPUs goes through the queue again, at its front."""

import pytest

from tests.control.runs import kit


@pytest.mark.slow
def test_it_gets_its_gpu_anew_before_a_job_that_waited(make_lab):
    lab = make_lab(1)
    lab.inventory(nodes={"n1": {"gpus": 1}})
    lab.run("up")
    say = 'echo "{} $CLUSTERCTL_START $CUDA_VISIBLE_DEVICES" >> /mnt/shared/order'
    failing = f'{say.format("first")}; {kit.gate("fail")}; test "$CLUSTERCTL_START" = retry'
    first = kit.submit(lab, failing, "--no-wait", needs={"gpus": 1}, recovery={"max_failures": 1})["id"]
    second = kit.submit(lab, say.format("second"), "--no-wait", needs={"gpus": 1})["id"]
    kit.open_gate(lab, "fail")
    lab.run("logs", second, "-f")
    assert [kit.listed(lab)[run]["status"] for run in (first, second)] == ["SUCCEEDED"] * 2
    assert (lab.shared / "order").read_text() == "first fresh 0\nfirst retry 0\nsecond fresh 0\n"
