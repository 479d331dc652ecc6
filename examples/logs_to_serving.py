"""From logs to a served model: python examples/logs_to_serving.py CHECKPOINT LOGS OUTPUT

LOGS is Parquet with a text `id`, an `obs` that may be null, and a `reward` to predict. OUTPUT is a new folder.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import ray.train.torch
import torch
from ray import train
from ray.data.preprocessors import Chain, Concatenator, SimpleImputer, StandardScaler

from rl_preproc import PolicyPreprocessor, PolicyTorchTrainer, get_loader, get_preprocessor, start_ray

if len(sys.argv) != 4:
    sys.exit(__doc__)
logs, output = sys.argv[2], Path(sys.argv[3]).resolve()
output.mkdir(parents=True)
start_ray()

# 1. Features. A row without an observation gets nulls, and after scaling, the mean.
pre = PolicyPreprocessor(sys.argv[1], outputs=["embedding", "value"], split_vectors=True, on_bad_rows="null")
columns = pre.get_output_columns()
chain = Chain(
    pre,
    StandardScaler(columns),
    SimpleImputer(columns, strategy="constant", fill_value=0.0),
    Concatenator(columns, "features", dtype=np.float32),
).fit(ray.data.read_parquet(logs))


# 2. Training, on two workers. The checkpoint gets the model and the whole Chain.
def loop():
    network = torch.nn.Linear(len(columns), 1)
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.1 / len(columns))
    batches = get_loader("train", batch_size=32, shuffle=True)
    for _ in range(10):
        for batch in batches:
            optimizer.zero_grad()
            (model(batch["features"])[:, 0] - batch["reward"]).square().mean().backward()
            optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(network.state_dict(), f"{folder}/model.pt")
        get_preprocessor().save(folder)
        train.report({}, checkpoint=train.Checkpoint.from_directory(folder))


result = PolicyTorchTrainer(
    loop,
    preprocessor=chain,
    datasets={"train": logs},
    scaling_config=train.ScalingConfig(num_workers=2),
    run_config=train.RunConfig("run", str(output)),
).fit()

# 3. From here on, only the checkpoint is used. Ray's steps are pickles, which need your trust.
served = PolicyPreprocessor.load(result.checkpoint, trust_code=True)
model = torch.nn.Linear(len(columns), 1)
model.load_state_dict(torch.load(f"{result.checkpoint.path}/model.pt"))


def score(batch):
    return {"id": batch["id"], "score": model(torch.tensor(batch["features"]))[:, 0].detach().numpy()}


served.read(logs).map_batches(score, batch_size=None).write_parquet(str(output / "scores"))
print("The batch scores are in", output / "scores")
print("One served row:", score(served.transform_batch({"id": ["new"], "obs": [[0.0, 0.1, 0.0, -0.1]]})))
