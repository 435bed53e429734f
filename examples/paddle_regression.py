"""Recovers the weights of a linear map with Paddle, from each rank's own batches.

rankrun -n 2 --framework paddle examples/paddle_regression.py
"""

import paddle
import paddle.distributed as dist

TRUE_WEIGHTS = [[2.0], [-3.0], [0.5]]

dist.init_parallel_env()
paddle.seed(dist.get_rank())
layer = paddle.nn.Linear(3, 1, bias_attr=False)
model = paddle.DataParallel(layer)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
truth = paddle.to_tensor(TRUE_WEIGHTS)

for _ in range(60):
    inputs = paddle.randn([16, 3])
    paddle.nn.functional.mse_loss(model(inputs), inputs @ truth).backward()
    optimizer.step()
    optimizer.clear_grad()

weights = []
dist.all_gather(weights, layer.weight.detach())
assert all(paddle.equal_all(other, weights[0]) for other in weights), "the ranks' models differ"
assert paddle.allclose(weights[0], truth, atol=0.01)
if dist.get_rank() == 0:
    print(f"result on {len(weights)} ranks: weights {[round(w, 2) for w in weights[0].flatten().tolist()]}")
