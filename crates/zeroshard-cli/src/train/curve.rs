//! Draws a run's losses from its files.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

use super::metrics::{EVALUATIONS, METRICS, losses};

/// The picture's name in `--out`.
pub const CURVE: &str = "loss.svg";

/// A longer curve is averaged down to about this many points.
const POINTS: usize = 500;

pub fn draw(out: &Path) -> Result<()> {
    let curves = [("training", METRICS, BLUE), ("validation", EVALUATIONS, RED)];
    let curves =
        curves.map(|(label, file, colour)| (label, averaged(&losses(&out.join(file))), colour));
    let points = || curves.iter().flat_map(|(_, points, _)| points);
    let (last, highest) =
        points().fold((1.0, 1e-3), |(x, y), point| (point.0.max(x), point.1.max(y)));
    let path = out.join(CURVE);
    let draw = || {
        let area = SVGBackend::new(&path, (720, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut builder = ChartBuilder::on(&area);
        builder.margin(16).x_label_area_size(40).y_label_area_size(50);
        let mut chart = builder.build_cartesian_2d(0.0..last, 0.0..1.05 * highest)?;
        chart.configure_mesh().max_light_lines(0).x_desc("step").y_desc("loss").draw()?;
        for (label, points, colour) in curves.iter().filter(|(_, points, _)| !points.is_empty()) {
            let line = LineSeries::new(points.clone(), colour.filled().stroke_width(2));
            let line = line.point_size(if points.len() <= 20 { 3 } else { 0 });
            let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2));
            chart.draw_series(line)?.label(*label).legend(key);
        }
        let corner = SeriesLabelPosition::UpperRight;
        chart.configure_series_labels().position(corner).background_style(WHITE).draw()?;
        area.present()
    };
    draw().with_context(|| format!("can't write {}", path.display()))
}

fn averaged(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let mean = |some: &[(f64, f64)]| {
        let loss = some.iter().map(|point| point.1).sum::<f64>() / some.len() as f64;
        (some[some.len() - 1].0, loss)
    };
    points.chunks(points.len().div_ceil(POINTS).max(1)).map(mean).collect()
}
