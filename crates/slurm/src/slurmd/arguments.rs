//! slurmd's command line.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmdArguments {
    /// `-N`.
    pub node: Option<String>,
    /// The `Gres=` in a dynamic node's `--conf`.
    pub gres: Option<String>,
    /// `-Z`: without `-N`, the node is named after the whole host name.
    pub is_dynamic: bool,
    /// `-F`: the controller chooses the node's name.
    pub is_future: bool,
    /// It prints something and exits, as `slurmd -C` does.
    pub only_prints: bool,
}

impl SlurmdArguments {
    /// Reads /proc/PID/cmdline as getopt would.
    pub fn parse(cmdline: &str) -> SlurmdArguments {
        let mut arguments = SlurmdArguments::default();
        let mut words = cmdline.split('\0').skip(1);
        while let Some(word) = words.next() {
            if let Some(option) = word.strip_prefix("--") {
                arguments.read_long(option, &mut words);
            } else if let Some(letters) = word.strip_prefix('-') {
                arguments.read_short(letters, &mut words);
            }
        }
        arguments
    }

    fn read_long<'a>(&mut self, option: &'a str, rest: &mut impl Iterator<Item = &'a str>) {
        match option.split_once('=') {
            Some(("conf", value)) => self.gres = gres_in(value),
            None if option == "conf" => self.gres = rest.next().and_then(gres_in),
            None if option == "version" => self.only_prints = true,
            _ => {}
        }
    }

    fn read_short<'a>(&mut self, letters: &'a str, rest: &mut impl Iterator<Item = &'a str>) {
        for (at, letter) in letters.char_indices() {
            match letter {
                'C' | 'G' | 'V' | 'h' => self.only_prints = true,
                'Z' => self.is_dynamic = true,
                // The rest of the word is a feature.
                'F' => {
                    self.is_future = true;
                    return;
                }
                'd' | 'f' | 'L' | 'n' | 'N' => {
                    let value = match &letters[at + 1..] {
                        "" => rest.next(),
                        attached => Some(attached),
                    };
                    if letter == 'N' {
                        self.node = value.map(str::to_owned);
                    }
                    return;
                }
                _ => {}
            }
        }
    }
}

fn gres_in(node_line: &str) -> Option<String> {
    let words = node_line.split_whitespace();
    let mut pairs = words.filter_map(|word| word.split_once('='));
    let (_, value) = pairs.rfind(|(key, _)| key.eq_ignore_ascii_case("Gres"))?;
    Some(value.trim_matches('"').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dynamic_nodes_gres_is_found_in_either_form_of_the_option() {
        for cmdline in [
            "slurmd\0-Z\0--conf\0CPUs=8 gres=gpu:t4:2 Feature=x\0",
            "slurmd\0-Z\0--conf=Gres=gpu:t4:2\0--conf-server=ctl\0",
        ] {
            assert_eq!(
                SlurmdArguments::parse(cmdline).gres.as_deref(),
                Some("gpu:t4:2")
            );
        }
        assert_eq!(SlurmdArguments::parse("slurmd\0-Z\0").gres, None);
    }

    #[test]
    fn the_node_is_found_however_the_options_are_joined() {
        for (line, node) in [
            ("slurmd -D -N n1", Some("n1")),
            ("slurmd -DvNn1 --systemd", Some("n1")),
            ("slurmd --systemd -N n0 -sN n1", Some("n1")),
            ("slurmd -L/var/log/Nodes -f -N", None),
            ("slurmd -FNVIDIA", None),
            ("slurmd -é -N", None),
        ] {
            let arguments = SlurmdArguments::parse(&line.replace(' ', "\0"));
            assert_eq!(arguments.node.as_deref(), node, "{line}");
            assert!(!arguments.only_prints, "{line}");
        }
        assert!(SlurmdArguments::parse("slurmd\0-vG\0-N\0n1\0").only_prints);
    }
}
