"""Render the depth of a box and three spheres with parallel rays."""
import torch

torch.manual_seed(0)
axis = torch.arange(-8, 9) / 8
origins = torch.nn.functional.pad(torch.cartesian_prod(axis, axis), (0, 1))
direction = torch.tensor([0.0, 0.0, 1.0])

corners = torch.tensor([[-0.5, -0.25, 3.0], [0.25, 0.5, 4.0]])
slabs = (corners[:, None] - origins) * direction.reciprocal()
enter, leave = torch.fmin(*slabs).amax(1), torch.fmax(*slabs).amin(1)
box = torch.where(enter < leave, enter, torch.inf)

centres = torch.rand(3, 3) * 2 + torch.tensor([-1.0, -1.0, 2.0])
offset = centres - origins[:, None]
along = offset @ direction
hit = along - (along**2 - offset.square().sum(-1) + 0.1).sqrt()
spheres = torch.where(hit > 0, hit, torch.inf)

depth, nearest = torch.cat([box[:, None], spheres], dim=1).min(1)
image = (255 * torch.exp(-0.3 * depth)).to(torch.uint8)
print("final output", image.float().mean().item(), nearest[depth.isfinite()].bincount().tolist())
