from fp8_distopt.cli import main
from fp8_distopt.doctor.checks import PROBES


def test_the_doctors_checks_pass_on_xla(capsys):
    assert main(["doctor", "--device", "xla"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == len(PROBES)
