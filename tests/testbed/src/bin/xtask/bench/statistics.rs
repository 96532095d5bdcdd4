//! Medians and percentiles.

/// The smallest sample that at least `share` of them do not exceed; NaN if there are none.
pub fn quantile(samples: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut samples: Vec<f64> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    let rank = (samples.len() as f64 * share).ceil() as usize;
    samples.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    quantile(samples, 0.5)
}

/// The geometric mean of the ratios within pairs, between the ends of two standard errors to either side.
pub fn mean_ratio(pairs: &[(f64, f64)]) -> [f64; 3] {
    let (logs, count) = (pairs.iter().map(|(first, second)| (first / second).ln()), pairs.len() as f64);
    let mean = logs.clone().sum::<f64>() / count;
    let variance = logs.map(|log| (log - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let margin = 2.0 * (variance / count).sqrt();
    [mean - margin, mean, mean + margin].map(f64::exp)
}

/// The most events in any 60 seconds, given their times in seconds.
pub fn busiest_minute(mut times: Vec<f64>) -> usize {
    times.sort_by(f64::total_cmp);
    let from = |(index, start): (usize, &f64)| times[index..].partition_point(|time| *time < start + 60.0);
    times.iter().enumerate().map(from).max().unwrap_or(0)
}

/// The seconds that regcred and the baseline took for the same writes, round by round.
#[derive(Default)]
pub struct Race {
    pub regcred: Vec<f64>,
    pub bare: Vec<f64>,
}

impl Race {
    pub fn medians(&self) -> (f64, f64) {
        (median(self.regcred.clone()), median(self.bare.clone()))
    }

    pub fn ratio(&self) -> f64 {
        let (regcred, bare) = self.medians();
        regcred / bare
    }

    /// The least and the greatest ratio within a round.
    pub fn spread(&self) -> (f64, f64) {
        let ratios = || self.regcred.iter().zip(&self.bare).map(|(regcred, bare)| regcred / bare);
        (quantile(ratios(), 0.0), quantile(ratios(), 1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_samples_and_never_round_in_our_favour() {
        assert_eq!(median([9.0, 1.0, 2.0]), 2.0);
        assert_eq!(quantile((1..=200).map(f64::from), 0.99), 198.0);
        assert_eq!(quantile((1..=50).map(f64::from), 0.99), 50.0);
        assert!(median([]).is_nan());
    }

    #[test]
    fn a_drift_that_both_of_a_pair_share_does_not_widen_their_ratio() {
        let rounded = |pairs: &[(f64, f64)]| mean_ratio(pairs).map(|ratio| (ratio * 100.0).round());
        assert_eq!(rounded(&[(9.0, 10.0), (90.0, 100.0)]), [90.0; 3]);
        assert_eq!(rounded(&[(2.0, 1.0), (1.0, 2.0)]), [25.0, 100.0, 400.0]);
    }

    #[test]
    fn the_busiest_minute_may_start_at_any_second() {
        assert_eq!(busiest_minute(vec![0.0, 119.0, 50.0, 70.0, 109.0, 55.0]), 4);
    }
}
