"""Fit axis-angle joint rotations to target quaternions."""
import torch

torch.manual_seed(0)
target = torch.nn.functional.normalize(torch.randn(6, 4), dim=-1)
pose = 0.3 * torch.randn(6, 3)
pose[4] = 0
pose.requires_grad_()
opt = torch.optim.Adam([pose], lr=0.05)


def to_quaternion(axis_angle):
    angle = axis_angle.norm(dim=-1, keepdim=True)
    ratio = torch.sin(angle / 2) / angle
    ratio = torch.where(angle > 1e-6, ratio, 0.5 - angle**2 / 48)
    return torch.cat([torch.cos(angle / 2), axis_angle * ratio], -1)


for _ in range(5):
    loss = (to_quaternion(pose) - target).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
