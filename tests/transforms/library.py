"""One of each transform in the library, and one as a user would write it."""

import torch

import fstep


def falling(count):
    return 0.5 / (1 + count)


def on_even_calls(flow):
    return flow.state.applied % 2 == 0


OTHERS = [
    fstep.chain(fstep.skip_nonfinite(), fstep.skip_above_norm(fstep.hyper("limit", 1.7))),
    fstep.skip_spikes(0.1, warmup_steps=2, patience=1),
    fstep.skip_spikes(0.1, of="loss", decay=falling, warmup_steps=2, name="loss_spikes"),
    fstep.chain(fstep.clip_by_global_norm(falling), fstep.clip_by_value(fstep.hyper("top", 0.05))),
    fstep.clip_adaptive(falling, select="0.*"),
    fstep.chain(
        fstep.zero_nonfinite(), fstep.scale_grads(falling, select="0.*"), fstep.add_noise(falling)
    ),
    fstep.chain(
        fstep.monitor("grads", each=True), fstep.monitor("params"), fstep.monitor("updates")
    ),
    fstep.chain(
        fstep.ema(fstep.hyper("decay", 0.5), warmup=True, buffers="average"),
        fstep.ema(falling, every=2, name="seldom"),
    ),
    fstep.swa(start=1, every=2, buffers="average"),
    fstep.when(on_even_calls, fstep.chain(fstep.skip_above_norm(1.7), fstep.sgd(0.1))),
    fstep.partition(body=("0.*", fstep.accumulate(2, fstep.sgd(0.1))), rest=("*", fstep.sgd())),
    fstep.accumulate(
        2,
        fstep.chain(
            fstep.skip_nonfinite(), fstep.clip_by_global_norm(0.5), fstep.adamw(0.01), fstep.ema()
        ),
    ),
]


OPTIMIZERS = [
    *(fstep.adam(0.01, amsgrad=True), fstep.adamw(falling, weight_decay_on="*.weight")),
    *(fstep.radam(0.01), fstep.nadam(0.01), fstep.lion(0.01), fstep.adagrad(0.01)),
    *(fstep.rmsprop(0.01, centered=True, momentum=0.5), fstep.lamb(0.01), fstep.lars(0.1)),
    fstep.sgd(fstep.hyper("lr", 0.1), momentum=0.9, dampening=0.1, maximize=True),
    *(fstep.adafactor(0.01), fstep.schedule_free_adamw(0.01)),
    fstep.partition(matrices=(["0.weight"], fstep.muon(0.01)), rest=("*", fstep.sgd(0.1))),
    fstep.lookahead(fstep.sgd(0.1), every=2),
    fstep.from_torch(torch.optim.AdamW, lr=0.01),
]


def sign_momentum():
    """A loop over the leaves, with some of its work in place and a norm of its own."""

    def update(flow, own):
        norm = sum(g.square().sum() for g in flow.grads.values()).sqrt()
        moments = {k: own[k].clone().mul_(0.9).add_(g, alpha=0.1) for k, g in flow.grads.items()}
        params = {k: p - 0.01 * moments[k].sign() / (1 + norm) for k, p in flow.params.items()}
        return flow.replace(params=params), moments

    def init(params, buffers):
        return {name: torch.zeros_like(p) for name, p in params.items()}

    return fstep.Transform("sign_momentum", init, update, "optimizer")
