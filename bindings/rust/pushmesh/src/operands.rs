//! What can stand for a tensor, or for a list of them.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::exchange::Route;
use crate::{Element, Result, View, ViewMut};

/// A tensor that an operation can read: a slice, array or `Vec` of [`Element`]s, a
/// [`Tensor`](crate::Tensor), a [`Buffer`](crate::Buffer), or a reference, `Box` or `Arc` of one.
///
/// Implement it for the tensors of another library:
///
/// ```
/// use pushmesh::{AsTensor, Result, View};
///
/// struct Samples(Vec<f32>);
///
/// impl AsTensor for Samples {
///     fn view(&self) -> Result<View<'_>> {
///         self.0.view()
///     }
/// }
/// ```
pub trait AsTensor {
    /// Borrows the memory, with its description.
    fn view(&self) -> Result<View<'_>>;
}

/// A tensor that an operation can write. A shared one is refused when the program is compiled:
///
/// ```compile_fail,E0277
/// let worker = pushmesh::Worker::open().unwrap();
/// let gradient = [1.0f32; 4];
/// worker.allreduce(&gradient).run();
/// ```
pub trait AsTensorMut: AsTensor {
    /// Borrows the memory, with its description.
    fn view_mut(&mut self) -> Result<ViewMut<'_>>;
}

impl<T: Element> AsTensor for [T] {
    fn view(&self) -> Result<View<'_>> {
        Ok(self.into())
    }
}

impl<T: Element> AsTensorMut for [T] {
    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(self.into())
    }
}

impl AsTensor for View<'_> {
    #[inline]
    fn view(&self) -> Result<View<'_>> {
        Ok(*self)
    }
}

impl AsTensor for ViewMut<'_> {
    #[inline]
    fn view(&self) -> Result<View<'_>> {
        Ok(self.0)
    }
}

impl AsTensorMut for ViewMut<'_> {
    #[inline]
    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        // SAFETY: `self` has the memory alone, and is borrowed for as long.
        Ok(unsafe { ViewMut::new(self.0) })
    }
}

/// Implements a trait of one method by that of the type that `Self` coerces to.
macro_rules! forward {
    ($name:ident $signature:tt: $([$($generics:tt)*] $outer:ty => $inner:ty,)*) => {$(
        impl<$($generics)*> $name for $outer {
            forward!(@method $signature $inner);
        }
    )*};
    (@method (view) $inner:ty) => {
        fn view(&self) -> Result<View<'_>> { <$inner>::view(self) }
    };
    (@method (view_mut) $inner:ty) => {
        fn view_mut(&mut self) -> Result<ViewMut<'_>> { <$inner>::view_mut(self) }
    };
    (@method (add_inputs) $inner:ty) => {
        fn add_inputs<'b>(&'b self, to: &mut Operands<'b>) -> Result<()> {
            <$inner>::add_inputs(self, to)
        }
    };
    (@method (mut $add:ident) $inner:ty) => {
        fn $add<'b>(&'b mut self, to: &mut Operands<'b>) -> Result<()> { <$inner>::$add(self, to) }
    };
}
pub(crate) use forward;

forward! { AsTensor (view):
    [T: Element, const N: usize] [T; N] => [T],
    [T: Element] Vec<T> => [T],
    [T: AsTensor + ?Sized] &T => T,
    [T: AsTensor + ?Sized] &mut T => T,
    [T: AsTensor + ?Sized] Box<T> => T,
    [T: AsTensor + ?Sized] Arc<T> => T,
}

forward! { AsTensorMut (view_mut):
    [T: Element, const N: usize] [T; N] => [T],
    [T: Element] Vec<T> => [T],
    [T: AsTensorMut + ?Sized] &mut T => T,
    [T: AsTensorMut + ?Sized] Box<T> => T,
}

/// The tensors of one call. Outside this crate it has no name, which seals the traits that use it.
#[derive(Debug, Default)]
pub struct Operands<'b> {
    pub(crate) inputs: SmallVec<[View<'b>; 4]>,
    /// These came from mutable views.
    pub(crate) outputs: SmallVec<[View<'b>; 4]>,
    /// For an exchange with several servers, how the two lists are shared out.
    pub(crate) routes: SmallVec<[Route<'b>; 4]>,
}

impl<'b> Operands<'b> {
    #[inline]
    pub(crate) fn input(&mut self, tensor: &'b (impl AsTensor + ?Sized)) -> Result<()> {
        self.inputs.push(tensor.view()?);
        Ok(())
    }

    #[inline]
    pub(crate) fn output(&mut self, tensor: &'b mut (impl AsTensorMut + ?Sized)) -> Result<()> {
        self.outputs.push(tensor.view_mut()?.0);
        Ok(())
    }

    /// Adds inputs from mutable views.
    pub(crate) fn writable_inputs(&mut self, tensors: &'b mut impl TensorListMut) -> Result<()> {
        let first = self.outputs.len();
        tensors.add_outputs(self)?;
        self.inputs.extend(self.outputs.drain(first..));
        Ok(())
    }

    /// All tensors, in the order in which a start gives their rows.
    pub(crate) fn into_tensors(self) -> Vec<View<'b>> {
        let (mut tensors, mut starts) = (Vec::new(), (0, 0));
        let last = (self.inputs.len(), self.outputs.len());
        for ends in self.routes.iter().map(|route| route.ends).chain([last]) {
            tensors.extend(&self.inputs[starts.0..ends.0]);
            tensors.extend(&self.outputs[starts.1..ends.1]);
            starts = ends;
        }
        tensors
    }
}

/// Tensors to read: an array, slice or `Vec` of [`AsTensor`]s, a tuple of up to eight, or `()`.
#[diagnostic::on_unimplemented(note = "one tensor is written `[&x]`, and none `()`")]
pub trait TensorList {
    #[doc(hidden)]
    fn add_inputs<'b>(&'b self, to: &mut Operands<'b>) -> Result<()>;
}

/// Tensors to write: as [`TensorList`], but of [`AsTensorMut`]s.
#[diagnostic::on_unimplemented(note = "one tensor is written `[&mut y]`, and none `()`")]
pub trait TensorListMut {
    #[doc(hidden)]
    fn add_outputs<'b>(&'b mut self, to: &mut Operands<'b>) -> Result<()>;
}

impl<T: AsTensor> TensorList for [T] {
    fn add_inputs<'b>(&'b self, to: &mut Operands<'b>) -> Result<()> {
        self.iter().try_for_each(|tensor| to.input(tensor))
    }
}

impl<T: AsTensorMut> TensorListMut for [T] {
    fn add_outputs<'b>(&'b mut self, to: &mut Operands<'b>) -> Result<()> {
        self.iter_mut().try_for_each(|tensor| to.output(tensor))
    }
}

forward! { TensorList (add_inputs):
    [T: AsTensor, const N: usize] [T; N] => [T],
    [T: AsTensor] Vec<T> => [T],
    [L: TensorList + ?Sized] &L => L,
    [L: TensorList + ?Sized] Arc<L> => L,
}

forward! { TensorListMut (mut add_outputs):
    [T: AsTensorMut, const N: usize] [T; N] => [T],
    [T: AsTensorMut] Vec<T> => [T],
    [L: TensorListMut + ?Sized] &mut L => L,
}

macro_rules! tuples {
    ($(($($name:ident $index:tt)*))*) => {$(
        impl<$($name: AsTensor),*> TensorList for ($($name,)*) {
            fn add_inputs<'b>(&'b self, _to: &mut Operands<'b>) -> Result<()> {
                $(_to.input(&self.$index)?;)*
                Ok(())
            }
        }

        impl<$($name: AsTensorMut),*> TensorListMut for ($($name,)*) {
            fn add_outputs<'b>(&'b mut self, _to: &mut Operands<'b>) -> Result<()> {
                $(_to.output(&mut self.$index)?;)*
                Ok(())
            }
        }
    )*};
}

tuples! {
    ()
    (A 0)
    (A 0 B 1)
    (A 0 B 1 C 2)
    (A 0 B 1 C 2 D 3)
    (A 0 B 1 C 2 D 3 E 4)
    (A 0 B 1 C 2 D 3 E 4 F 5)
    (A 0 B 1 C 2 D 3 E 4 F 5 G 6)
    (A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7)
}
