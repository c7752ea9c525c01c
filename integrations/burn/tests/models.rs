//! The awkward models, on ranks that are threads.

use burn::module::{Lora, Param, ParamId};
use burn::nn::{BatchNormConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::quantization::QuantScheme;
use ringway_burn::ringway::Group;
use ringway_burn::{ErrorKind, Replica};

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

#[derive(Module, Debug)]
struct Mixed {
    floats: Vec<Param<Tensor<2>>>,
    empty: Param<Tensor<1>>,
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

#[derive(Module, Debug)]
struct Stack {
    layers: Vec<Linear>,
}

impl Mixed {
    fn new(rank: usize) -> Self {
        let floats =
            FLOATS.map(|dtype| Tensor::full([3, 7], rank as f32 + 1.0, (&device(), dtype)));
        let counts = Tensor::from_data([i64::MAX - rank as i64], (&device(), DType::I64));
        let mask = Tensor::from_data([rank == 0, rank != 0, true], &device());
        Self {
            floats: floats.map(Param::from_tensor).to_vec(),
            empty: Param::from_tensor(Tensor::zeros([0], &device())),
            counts: Param::initialized(ParamId::new(), counts),
            mask: Param::initialized(ParamId::new(), mask),
        }
    }
}

impl Stack {
    fn new(widths: &[usize]) -> Self {
        Self {
            layers: widths.iter().map(|&len| LinearConfig::new(2, len).init(&device())).collect(),
        }
    }
}

/// What `body` returns on each of `size` ranks, with buckets that most tensors overflow.
fn on_ranks<T: Send>(size: usize, body: impl Fn(Replica) -> T + Sync) -> Vec<T> {
    let replica = |group| Replica::new(group).with_bucket_bytes(16);
    std::thread::scope(|scope| {
        let groups = Group::local(size).unwrap().into_iter();
        let ranks: Vec<_> = groups.map(|group| scope.spawn(|| body(replica(group)))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn device() -> Device {
    Device::flex().autodiff()
}

fn vector(value: usize) -> Param<Tensor<1>> {
    Param::from_tensor(Tensor::full([5], value as f32, &device()))
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    tensor.into_data().iter().collect()
}

/// The gradients in `model` of `factor` times the sum of all the elements of `terms`.
fn gradients<const D: usize>(
    model: &impl Module,
    terms: &[Param<Tensor<D>>],
    factor: usize,
) -> GradientsParams {
    let sums = terms.iter().map(|param| param.val().sum().cast(DType::F32));
    let loss = sums.reduce(|a, b| a + b).unwrap() * factor as f32;
    GradientsParams::from_grads(loss.backward(), model)
}

#[test]
fn every_type_is_broadcast_and_checked() {
    on_ranks(2, |replica| {
        let mut model = Mixed::new(replica.rank());
        let error = replica.check(&model).unwrap_err();
        assert_eq!(error.parameter(), Some("counts"));
        assert!(
            error.to_string().contains("floats.0, floats.1, floats.2, floats.3, mask"),
            "{error}"
        );

        replica.broadcast(&mut model).unwrap();
        let first = Mixed::new(0);
        for (found, wanted) in model.floats.iter().zip(&first.floats) {
            assert_eq!(found.to_data(), wanted.to_data());
        }
        assert_eq!(model.counts.to_data(), first.counts.to_data());
        assert_eq!(model.mask.to_data(), first.mask.to_data());
        replica.check(&model).unwrap();
    });
}

#[test]
fn gradients_of_mixed_types_are_averaged() {
    on_ranks(4, |replica| {
        let model = Mixed::new(0);
        let mut store = gradients(&model, &model.floats, replica.rank());
        if replica.rank() == 1 {
            store.register(model.empty.id, Tensor::<1>::zeros([0], &Device::flex()));
        }
        replica.average_gradients(&model, &mut store).unwrap();
        for param in &model.floats {
            let gradient = store.get::<2>(param.id).unwrap();
            assert_eq!((gradient.dtype(), gradient.dims()), (param.dtype(), [3, 7]));
            assert_eq!(values(gradient), [1.5; 21]);
        }
        assert_eq!((store.len(), store.get::<1>(model.empty.id).unwrap().dims()), (5, [0]));
    });
}

#[test]
fn a_broadcast_fills_lazy_parameters_and_keeps_their_ids_and_freezing() {
    let weights = on_ranks(2, |replica| {
        let mut model = Stack::new(&[3, 3]);
        model.layers[1] = model.layers[1].clone().no_grad();
        let ids = |model: &Stack| Vec::from_iter(model.layers.iter().map(|layer| layer.weight.id));
        let before = ids(&model);
        assert!(!model.layers[0].weight.is_initialized());

        replica.broadcast(&mut model).unwrap();
        assert_eq!(ids(&model), before);
        for model in [model.valid().train(), model.clone()] {
            let flags = model.layers.iter().map(|layer| layer.weight.is_require_grad());
            assert_eq!(Vec::from_iter(flags), [true, false]);
        }
        Vec::from_iter(model.layers.iter().map(|layer| values(layer.weight.val())))
    });
    assert_eq!(weights[0], weights[1]);
}

#[test]
fn a_model_that_is_not_yet_training_can_be_broadcast() {
    on_ranks(2, |replica| {
        let mut model = vector(replica.rank()).valid();
        replica.broadcast(&mut model).unwrap();
        assert!(!model.is_autodiff() && values(model.val()) == [0.0; 5]);
        assert!(model.train().is_require_grad());
    });
}

#[test]
fn a_parameter_that_no_rank_trains_escapes_weight_decay() {
    on_ranks(4, |replica| {
        let model = vec![vector(1), vector(1).no_grad(), vector(1), vector(1)];
        let mut store = gradients(&model, &model[..if replica.rank() == 3 { 3 } else { 2 }], 8);
        replica.average_gradients(&model, &mut store).unwrap();
        let averages = model.iter().map(|param| store.get::<1>(param.id).map(|g| values(g)[0]));
        assert_eq!(Vec::from_iter(averages), [Some(8.0), None, Some(2.0), None]);

        let model = AdamWConfig::new().with_weight_decay(0.5).init().step(0.1, model, store);
        let moved = model.iter().map(|param| values(param.val()) != [1.0; 5]);
        assert_eq!(Vec::from_iter(moved), [true, false, true, false]);
        replica.check(&model).unwrap();
    });
}

#[test]
fn tied_parameters_stay_tied() {
    on_ranks(3, |replica| {
        let mut model = vec![vector(replica.rank()); 2];
        replica.broadcast(&mut model).unwrap();
        assert_eq!(values(model[1].val()), [0.0; 5]);
        let mut store = gradients(&model, &model, replica.rank());
        replica.average_gradients(&model, &mut store).unwrap();
        assert_eq!(values(store.get::<1>(model[0].id).unwrap()), [2.0; 5]);

        // Once they have drifted apart, each keeps its own values.
        model[1] = model[1].clone().map(|_| vector(7 + replica.rank()).val());
        replica.broadcast(&mut model).unwrap();
        assert_eq!((values(model[0].val()), values(model[1].val())), (vec![0.0; 5], vec![7.0; 5]));
    });
}

#[test]
fn running_statistics_are_broadcast_but_not_checked() {
    on_ranks(2, |replica| {
        let mut norm = BatchNormConfig::new(1).with_momentum(1.0).init(&device());
        for step in 1..=2 {
            norm.forward(Tensor::<2>::full([4, 1], (step + 10 * replica.rank()) as f32, &device()));
        }
        assert_eq!(values(norm.running_mean.value()), [1.0 + 10.0 * replica.rank() as f64]);
        replica.check(&norm).unwrap();
        replica.broadcast(&mut norm).unwrap();
        assert_eq!(values(norm.running_mean.value_sync()), [2.0]);
    });
}

#[test]
fn adapters_and_quantised_weights_are_broadcast() {
    let outcomes = on_ranks(2, |replica| {
        let ramp = Tensor::<1, Int>::arange(0..32, &Device::flex()).float() + replica.rank() as f32;
        let quantised = ramp.quantize_dynamic(&QuantScheme::default());
        let adapted = Stack::new(&[4]).apply_lora(Lora::new(2, 1.0));
        let mut model = (Param::initialized(ParamId::new(), quantised), adapted);
        replica.broadcast(&mut model).unwrap();
        replica.check(&model).unwrap();
        let adapter = model.1.layers[0].weight.adapter().unwrap();
        assert!(adapter.a.is_require_grad() && matches!(model.0.dtype(), DType::QFloat(_)));
        (values(model.0.val().dequantize()), values(adapter.a.val()))
    });
    assert_eq!(outcomes[0], outcomes[1]);
}

#[test]
fn errors_name_a_parameter_by_its_path() {
    on_ranks(3, |replica| {
        let odd = replica.rank() == 2;
        let mut model = Stack::new(&[3, if odd { 4 } else { 3 }]);
        let error = replica.broadcast(&mut model).unwrap_err();
        let found = (error.kind(), error.parameter(), error.ranks());
        assert_eq!(found, (ErrorKind::Structure, Some("layers.1.bias"), &[2][..]));

        let mut model = Stack::new(&[3, 3]);
        replica.broadcast(&mut model).unwrap();
        if odd {
            model.layers[1].weight = model.layers[1].weight.clone().map(|weight| weight + 1.0);
        }
        let error = replica.check(&model).unwrap_err();
        let found = (error.kind(), error.parameter(), error.ranks());
        assert_eq!(found, (ErrorKind::Values, Some("layers.1.weight"), &[2][..]));

        let error = replica.check(&vector(replica.rank())).unwrap_err();
        assert_eq!(error.parameter(), Some("#1"));
    });
}

#[test]
fn a_gradient_of_another_shape_is_an_error() {
    on_ranks(2, |replica| {
        let (model, mut store) = (vec![vector(1)], GradientsParams::new());
        store.register(model[0].id, Tensor::<1>::zeros([5 + replica.rank()], &Device::flex()));
        let error = replica.average_gradients(&model, &mut store).unwrap_err().to_string();
        assert!(error.contains("its gradient is (F32, [6])"), "{error}");
    });
}
