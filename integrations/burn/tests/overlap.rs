//! Averaging during the backward pass, on ranks that are threads.

use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::{Duration, Instant};

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_core::backend::autodiff::checkpoint::base::Checkpointer;
use burn_core::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn_core::backend::autodiff::grads::Gradients;
use burn_core::backend::autodiff::ops::{Backward, Ops, unary};
use burn_core::backend::{Autodiff, Flex};
use ringway_burn::ringway::{self, Group};
use ringway_burn::{ErrorKind, Replica};

const WIDTH: usize = 128;

fn on_ranks(size: usize, body: impl Fn(Replica) + Sync) {
    thread::scope(|scope| {
        for group in Group::local(size).unwrap() {
            scope.spawn(|| body(Replica::new(group).with_bucket_bytes(8 << 10)));
        }
    });
}

fn device() -> Device {
    Device::flex().autodiff()
}

fn layers(count: usize, device: &Device) -> Vec<Linear> {
    (0..count).map(|_| LinearConfig::new(WIDTH, WIDTH).init(device)).collect()
}

fn inputs(device: &Device) -> Tensor<2> {
    Tensor::random([3, WIDTH], Distribution::Default, device)
}

/// The mean square of what `layers` make of `inputs`.
fn loss<'a>(layers: impl IntoIterator<Item = &'a Linear>, inputs: &Tensor<2>) -> Tensor<1> {
    layers.into_iter().fold(inputs.clone(), |x, layer| layer.forward(x).tanh()).square().mean()
}

fn values(layer: &Linear, store: &GradientsParams) -> Option<[TensorData; 2]> {
    let weight = store.get::<2>(layer.weight.id)?.into_data();
    Some([weight, store.get::<1>(layer.bias.as_ref()?.id)?.into_data()])
}

#[test]
fn the_averages_are_those_of_averaging_afterwards() {
    // The sum of two numbers does not depend on their order, so the bits must match.
    on_ranks(2, |replica| {
        for device in [device(), device().gradient_checkpointing()] {
            let mut model = layers(7, &device);
            model[5] = model[5].clone().no_grad();
            model.push(model[6].clone());
            // Layer 3 never runs, 5 is frozen and 7 is tied to 6. From pass to pass and from rank to rank, the
            // others run once, twice or not at all, and in another order.
            let routes: [&[usize]; 3] = [&[0, 1, 4, 1, 5, 6, 7], &[4, 1, 2, 0, 5, 7], &[0, 1, 6]];
            let passes = [[1, 1], [1, 1], [0, 1], [0, 1], [1, 0], [2, 2], [2, 1], [0, 0], [1, 1]];
            for (pass, choices) in passes.into_iter().enumerate() {
                let (route, inputs) = (routes[choices[replica.rank()]], inputs(&device));
                let loss = || loss(route.iter().map(|&index| &model[index]), &inputs);

                let found = replica.backward(&model, loss()).unwrap();
                let mut wanted = GradientsParams::from_grads(loss().backward(), &model);
                replica.average_gradients(&model, &mut wanted).unwrap();
                assert!(found.len() == wanted.len() && found.len() >= 6, "pass {pass}");
                for (index, layer) in model.iter().enumerate() {
                    let same = values(layer, &found) == values(layer, &wanted);
                    assert!(same, "pass {pass}, layer {index}");
                }
            }
        }
    });
}

#[test]
fn every_type_is_averaged_on_any_number_of_ranks() {
    for size in [1, 3, 4] {
        on_ranks(size, |replica| {
            let types = [DType::F64, DType::F16, DType::F32, DType::BF16];
            let ones = |dtype| Param::from_tensor(Tensor::<1>::ones([5], (&device(), dtype)));
            let model = types.map(ones).to_vec();
            // Only the second pass overlaps.
            for _pass in 0..2 {
                let sums = model.iter().map(|param| param.val().sum().cast(DType::F32));
                let loss = sums.reduce(|a, b| a + b).unwrap() * (6 * replica.rank() + 3) as f32;
                let store = replica.backward(&model, loss).unwrap();
                for param in &model {
                    let gradient = store.get::<1>(param.id).unwrap();
                    assert_eq!(gradient.dtype(), param.dtype());
                    let values = Vec::from_iter(gradient.into_data().iter::<f64>());
                    assert_eq!(values, [3.0 * size as f64; 5]);
                }
            }
        });
    }
}

/// An operation that changes nothing. Its backward step waits until the group has received this many bytes.
#[derive(Debug)]
struct Gate(Group, u64);

impl Backward<Flex, 1> for Gate {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while received(&self.0) < self.1 {
            assert!(Instant::now() < deadline, "nothing travelled during the backward pass");
            thread::sleep(Duration::from_millis(1));
        }
        unary::<Flex, _>(ops.parents, ops.node, gradients, |gradient| gradient);
    }
}

fn received(group: &Group) -> u64 {
    let links = group.counters().unwrap().links;
    links.iter().flat_map(|link| &link.rails).map(|rail| rail.received).sum()
}

#[test]
fn the_last_layer_travels_before_the_first_is_computed_and_only_once() {
    on_ranks(2, |replica| {
        let (model, layer_bytes) = (layers(2, &device()), (4 * WIDTH * WIDTH) as u64);
        replica.backward(&model, loss(&model, &inputs(&device()))).unwrap();
        let before = received(replica.group());

        let hidden = model[0].forward(inputs(&device()));
        let (values, node) = hidden.try_into_primitive::<Autodiff<Flex>>().unwrap().into_parts();
        let gate = Gate(replica.group().clone(), before + layer_bytes);
        let hidden = gate.prepare::<NoCheckpointing>([node]).compute_bound().stateless(values);
        let loss = loss(&model[1..], &Tensor::from_primitive::<Autodiff<Flex>>(hidden));
        assert_eq!(replica.backward(&model, loss).unwrap().len(), 4);
        assert!(received(replica.group()) < before + 3 * layer_bytes);
    });
}

#[test]
fn models_that_differ_are_an_error_and_leave_the_group_usable() {
    on_ranks(2, |replica| {
        let model = layers(1 + replica.rank(), &device());
        let error = replica.backward(&model, loss(&model, &inputs(&device()))).unwrap_err();
        assert_eq!((error.kind(), error.parameter()), (ErrorKind::Structure, Some("1.bias")));
        replica.group().barrier().unwrap();
    });
}

#[test]
fn a_panic_in_the_backward_pass_leaves_no_rank_waiting() {
    on_ranks(2, |replica| {
        let model = layers(1, &device());
        replica.backward(&model, loss(&model, &inputs(&device()))).unwrap();
        let loss = loss(&model, &inputs(&device()));
        if replica.rank() == 0 {
            let error = replica.backward(&model, loss).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Group(ringway::ErrorKind::Aborted));
            assert_eq!(error.ranks(), [1]);
            return;
        }
        // burn refuses a second pass over one graph.
        loss.backward();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| replica.backward(&model, loss)));
        assert!(outcome.is_err());
    });
}
