import re


def test_two_ranks_have_the_results_of_one(output_of, monkeypatch):
    def hashes(ranks):
        launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
        return re.findall(r"to (\w{16})", output_of("two_ranks.py", launcher=launcher, threads=1))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [one == two for one, two in zip(hashes(1), hashes(2), strict=True)] == [False, False, True, True]
