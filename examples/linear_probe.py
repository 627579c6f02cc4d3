"""Which layer knows the label? Records each one over a dataset, and fits a linear probe to it.

    python examples/linear_probe.py model.pt2 data.jsonl acts/ --select 'transformer.h.*'

Each sample has the program's inputs and an integer label. For images, pass --pool mean:2,3.
"""

import argparse

import torch

import pt2kit


def held_out_accuracy(features, labels):
    """Of a logistic regression that is fitted to a random three quarters of the rows."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    test, train = order.tensor_split([len(labels) // 4])
    features = (features - features[train].mean(0)) / (features[train].std(0) + 1e-6)
    probe = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    optimiser = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = torch.nn.functional.cross_entropy(probe(features[train]), labels[train])
        value = value + 1e-3 * probe.weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return (probe(features[test]).argmax(1) == labels[test]).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a .pt2 file")
    parser.add_argument("dataset", help="a .jsonl or .safetensors file, or a folder of samples")
    parser.add_argument("store", help="the folder for the activations; a second run reuses it")
    parser.add_argument("--select", required=True, help="the layers to probe")
    parser.add_argument("--label", default="label", help="the column to predict")
    parser.add_argument("--pool", default="mean")
    args = parser.parse_args()

    program = pt2kit.load(args.model)
    store = pt2kit.record(
        program, args.dataset, args.store, select=args.select, pool=args.pool, keep=args.label
    )
    labels = store.columns[args.label][:].long()
    for address, rows in store.items():
        if rows.per == "row":
            features = rows[:].reshape(len(labels), -1).float()
            print(f"{held_out_accuracy(features, labels):6.1%}  {address}")
    print(f"{labels.bincount().max() / len(labels):6.1%}  always guessing the commonest label")


if __name__ == "__main__":
    main()
