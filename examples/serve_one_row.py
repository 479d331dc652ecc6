"""Serve one row with a model from trainers/supervised.py: python examples/serve_one_row.py CHECKPOINT ROW

ROW is JSON, such as '{"obs": [0.0, 0.1, 0.0, -0.1]}'. No Ray starts.
"""

import json
import sys
from itertools import pairwise

import torch

from rl_preproc import PolicyPreprocessor

if len(sys.argv) != 3:
    sys.exit(__doc__)

# Once, when the server starts.
pre = PolicyPreprocessor.load(sys.argv[1])
saved = torch.load(f"{sys.argv[1]}/model.pt", map_location="cpu", weights_only=True)
layers = [layer for a, b in pairwise(saved["widths"]) for layer in (torch.nn.Linear(a, b), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers[:-1])
model.load_state_dict(saved["model"])


# For each request.
@torch.no_grad()
def predict(row):
    batch = pre.transform_batch({name: [value] for name, value in row.items()})
    result = model(torch.cat([torch.tensor(batch[name]).flatten().float() for name in pre.get_output_columns()]))
    is_classifier = len(result) > 1
    return result.argmax().item() if is_classifier else result.item()


print(json.dumps({"prediction": predict(json.loads(sys.argv[2]))}))
