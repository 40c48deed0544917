//! A float sum that keeps what each addition rounds off (Knuth's two-sum), so that it neither drifts
//! nor depends noticeably on the order of its terms.

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sum {
    rounded: f64,
    error: f64,
}

impl Sum {
    pub fn add(&mut self, term: f64) {
        let rounded = self.rounded + term;
        let added = rounded - self.rounded;
        self.error += (self.rounded - (rounded - added)) + (term - added);
        self.rounded = rounded;
    }

    pub fn value(self) -> f64 {
        if self.rounded.is_finite() {
            self.rounded + self.error
        } else {
            self.rounded
        }
    }
}
