"""Viterbi path and state posteriors of a left-to-right hidden Markov model."""
import torch

torch.manual_seed(0)
moves = (0.7 * torch.eye(4) + 0.3 * torch.eye(4).roll(1, 1).triu()).log()
emission = torch.rand(4, 4).softmax(1).log()[:, torch.randint(4, (12,))].T
start = torch.tensor([1.0, 0.0, 0.0, 0.0]).log()

best, forward, pointers = start + emission[0], [start + emission[0]], []
for row in emission[1:]:
    best, came_from = (best[:, None] + moves).max(0)
    best += row
    pointers.append(came_from)
    forward.append((forward[-1][:, None] + moves).logsumexp(0) + row)
backward = [start.flip(0)]
for row in emission[1:].flip(0):
    backward.append((moves + row + backward[-1]).logcumsumexp(1)[:, -1])

path = [3]
for came_from in reversed(pointers):
    path.append(int(came_from[path[-1]]))
posterior = (torch.stack(forward) + torch.stack(backward[::-1])).softmax(1)
print("final output", path[::-1], torch.special.entr(posterior).sum().item())
