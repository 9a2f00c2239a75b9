"""The losses of `common.linear` in torch, without synchronisation between host and device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from molpath_platform.methods.base import Target
from molpath_platform.methods.mil.batch import copy_to_device


def compute_loss(outputs: Tensor, target: Target) -> Tensor:
    """Compute the summed cross-entropy, half squared error or negative Cox log-likelihood.

    Args:
        outputs: Shape (patients, outputs).
        target: The target values of the same patients.
    """
    device = outputs.device
    if target.kind == "survival":
        # Ranks keep apart the times that would be tied in float32.
        time_ranks = np.unique(target.values, return_inverse=True)[1]
        return _compute_cox_loss(
            outputs[:, 0], copy_to_device(time_ranks, device), copy_to_device(target.events, device)
        )
    if target.kind == "number":
        values = copy_to_device(target.values.astype(np.float32), device)
        return (outputs[:, 0] - values).square().sum() / 2
    labels = copy_to_device(target.values.astype(np.int64), device)
    return functional.cross_entropy(outputs, labels, reduction="sum")


def _compute_cox_loss(log_risks: Tensor, times: Tensor, events: Tensor) -> Tensor:
    """Use Efron's correction for ties. Row i of each matrix is the risk set of patient i."""
    is_at_risk = (times >= times[:, None]).to(log_risks.dtype)
    is_tied_event = ((times == times[:, None]) & events).to(log_risks.dtype)
    tie_fractions = is_tied_event.tril(-1).sum(dim=1) / is_tied_event.sum(dim=1).clamp(min=1)
    weights = is_at_risk - tie_fractions[:, None] * is_tied_event
    log_hazard_sums = torch.logsumexp(log_risks + weights.log(), dim=1)
    return ((log_hazard_sums - log_risks) * events).sum()
