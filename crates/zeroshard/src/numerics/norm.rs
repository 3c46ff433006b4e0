//! Norms of any order.

/// The norm of `values`, which is also that of a whole whose parts have those norms. `order` is
/// positive, and may be infinite. A NaN among them gives NaN.
pub(crate) fn norm(values: impl IntoIterator<Item = f32>, order: f32) -> f64 {
    let (sizes, order) = (values.into_iter().map(|value| f64::from(value).abs()), f64::from(order));
    if order.is_infinite() {
        return sizes
            .fold(0.0, |most, size| if size > most || size.is_nan() { size } else { most });
    }
    sizes.map(|size| size.powf(order)).sum::<f64>().powf(order.recip())
}
