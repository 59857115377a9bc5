"""A second process that runs the same model compiles nothing."""

import json

from graphs import run_script

PROGRAM = """
    import json, runpy, torch, torch_mlc

    model = runpy.run_path(os.environ["MODEL"])["model"]
    torch.manual_seed(int(os.environ["PYTHONHASHSEED"]))
    x, weight = torch.randn(4, 16), torch.randn(16, 16, requires_grad=True)
    results = [torch.compile(model, backend="mlc")(x, weight), model(x, weight)]
    gradients = [torch.autograd.grad(y.sum(), weight) for y in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*gradients)
    print(json.dumps(torch_mlc.counters()))
"""


def test_forward_and_backward_graphs_are_found_again(tmp_path):
    model = tmp_path / "model.py"
    model.write_text("def model(x, weight):\n    return (x.softmax(-1) @ weight).tanh() * 3\n")
    cold, warm = (
        json.loads(run_script(tmp_path, PROGRAM, {"MODEL": str(model), "PYTHONHASHSEED": seed}))
        for seed in ("1", "2")
    )
    assert cold["graphs_compiled"] == 2 and cold["kernels_compiled"] >= 3
    assert warm == {"graphs_compiled": 0, "kernels_compiled": 0, "cache_hits": 2}
