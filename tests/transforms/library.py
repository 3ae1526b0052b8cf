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

    def update(flow, opt_state):
        norm = sum(g.square().sum() for g in flow.grads.values()).sqrt()
        moments = {
            k: opt_state[k].clone().mul_(0.9).add_(g, alpha=0.1) for k, g in flow.grads.items()
        }
        params = {k: p - 0.01 * moments[k].sign() / (1 + norm) for k, p in flow.params.items()}
        return flow.replace(params=params), moments

    def init(params, buffers):
        return {name: torch.zeros_like(p) for name, p in params.items()}

    return fstep.Transform("sign_momentum", init, update, "optimizer")


def with_foreach():
    """RMSProp with a clip, in torch's operations on lists."""

    def update(flow, opt_state):
        grads, squares = list(flow.grads.values()), [opt_state[name] for name in flow.grads]
        norm = torch.stack(torch._foreach_norm(grads, 2, torch.float64)).norm()
        grads = torch._foreach_div(grads, 1 + norm)
        squares = torch._foreach_mul(squares, 0.9)
        torch._foreach_addcmul_(squares, grads, grads, 0.1)
        roots = torch._foreach_maximum(torch._foreach_sqrt(squares), [1e-3] * len(squares))
        params = [flow.params[name] for name in flow.grads]
        params = torch._foreach_addcdiv(params, grads, roots, value=-0.01)
        named = [dict(zip(flow.grads, new, strict=True)) for new in (params, squares)]
        return flow.replace(params=named[0]), named[1]

    return fstep.Transform("with_foreach", sign_momentum().init, update, "optimizer")
