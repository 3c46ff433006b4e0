//! Walks over a Burn module, and turns it into a template that holds no weights.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Tensor};

/// What to do with each float tensor of a module.
pub(crate) trait Each {
    fn each<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>>;
}

/// Maps `module`'s float tensors, which Burn shows as parameters even if they are running state.
pub(crate) fn map<M: Module>(module: M, each: &mut impl Each) -> M {
    module.map(&mut Named { path: Vec::new(), each })
}

struct Named<'a, E> {
    path: Vec<String>,
    each: &'a mut E,
}

impl<E: Each> ModuleMapper for Named<'_, E> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.each.each(&self.path.join("."), param)
    }
}

/// One appearance of a float tensor in a module.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub name: String,
    pub id: ParamId,
    pub shape: Vec<usize>,
    pub device: Device,
    pub trainable: bool,
    /// Whether it is running state, such as a batch norm's mean.
    pub is_buffer: bool,
    /// Whether it is the weight of an FP8 layer.
    pub is_fp8: bool,
}

/// Lists `module`'s float tensors in order, without initialising lazy ones.
pub(crate) fn survey<M: Module>(module: &M) -> Vec<Entry> {
    struct Relabel(Vec<Entry>);
    impl Each for Relabel {
        fn each<const D: usize>(
            &mut self,
            name: &str,
            mut param: Param<Tensor<D>>,
        ) -> Param<Tensor<D>> {
            self.0.push(Entry {
                name: name.to_owned(),
                id: param.id,
                shape: param.lazy_shape().to_vec(),
                device: param.lazy_device(),
                trainable: stand_in(param.clone()).is_require_grad(),
                is_buffer: false,
                is_fp8: false,
            });
            param.id = ParamId::new();
            param
        }
    }
    /// Each id, and whether its field is an FP8 layer's weight.
    struct Ids(Vec<(ParamId, bool)>, bool);
    impl ModuleVisitor for Ids {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.1 = (name, container) == ("weight", crate::fp8::CONTAINER);
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push((param.id, self.1));
        }
    }
    // Running state gives itself away by keeping its id when a mapper changes it.
    let (mut entries, mut ids) = (Relabel(Vec::new()), Ids(Vec::new(), false));
    map(module.clone(), &mut entries).visit(&mut ids);
    for (entry, (id, is_fp8)) in entries.0.iter_mut().zip(ids.0) {
        (entry.is_buffer, entry.is_fp8) = (entry.id == id, is_fp8);
    }
    entries.0
}

/// `param` with one element for its value. It keeps its id, its load and save mappers and whether it
/// is trained, and a lazy `param` is not initialised.
pub(crate) fn stand_in<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    let (id, device) = (param.id, param.lazy_device());
    param.transform_for_load(Tensor::zeros([1; D], &device), id)
}

/// Replaces the parameters in `known` with [stand-ins](stand_in).
pub(crate) struct Hollow<'a>(pub &'a HashMap<ParamId, usize>);

impl Each for Hollow<'_> {
    fn each<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.0.contains_key(&param.id) { stand_in(param) } else { param }
    }
}
