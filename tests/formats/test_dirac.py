import pytest

from tests.formats.reading import adapted, convert, jdl, read, refusal, warned


@pytest.mark.parametrize(
    ("attributes", "gpus", "cpus"),
    [
        (['Tags = "NVidiaGPU, long"'], 1, None),
        (['Tags = {"4Processors"}', 'Tag = "gpu"'], 1, 4),
        (['NumberOfProcessors = "3"', "MinNumberOfProcessors = 8"], 0, 3),
        (['JobRequirements = [ Tags = {"gpu"}; ]'], 0, None),
    ],
)
def test_resources(attributes, gpus, cpus):
    job = jdl(*attributes).job
    assert (job.gpus.count, job.cpus) == (gpus, cpus)


@pytest.mark.parametrize(
    ("attributes", "values"),
    [
        (["Parameters = 3", "ParameterStart = 2", "ParameterFactor = 3"], ["2", "6", "18"]),
        (["Parameters = 2", "ParameterStep = 0.5"], ["1.0", "1.5"]),
        (['Parameters = {"a", b, {"c", "d"}}'], ["a", "b", "c,d"]),
    ],
)
def test_parameters(attributes, values):
    job = jdl('Arguments = "-x %s"', *attributes).job
    assert job.command == ("./work.sh", "-x", "{{parameter}}")
    assert list(job.sweep["parameter"]) == values


def test_named_parameters_choose_inputs_and_outputs():
    job = jdl(
        *("Parameters = 2", 'Parameters.A = {"a", "b"}', 'Parameters.B = {"1", "2"}'),
        *('InputSandbox = {"%(A)s.txt"}', 'OutputSandbox = {"%(B)s-%j.txt"}'),
    ).job
    assert job.values(1) == {"parameter_A": "b", "parameter_B": "2"}
    assert (job.inputs, job.outputs) == (("a.txt", "b.txt"), ("{{parameter_B}}-*.txt",))


def test_parameters_may_choose_each_job_s_grid_files():
    described = jdl("Parameters = 11", "ParameterStep = 2", 'OutputData = {"%n-%s-%j.dat"}')
    home = adapted(described, "dirac").job
    assert home.native["dirac"] == ('OutputData = {"{{number}}-{{parameter}}-%j.dat"}',)
    assert home.values(2) == {"parameter": "5", "number": "02"}
    assert warned(adapted(described, "local"), 'job:5: OutputData = {"%n-%s-%j.dat"}')


def test_a_job_s_name_holds_no_parameter():
    assert jdl('JobName = "%n_kelp"', "Parameters = 2").job.name == "kelp"


def test_the_executable_may_name_a_variable_of_the_worker():
    assert read('Executable = "$ROOT/bin/work";').job.command == '"${ROOT}/bin/work"'


def test_arguments_pass_through_a_shell():
    assert jdl("Arguments = \"'a b' $HOME\"").job.command == "./work.sh 'a b' $HOME"


@pytest.mark.parametrize(
    ("line", "gpus", "message"),
    [
        ('JobName = "a"; # note\nTags = "gpu";', 1, "joins this comment"),
        ('// note\nTags = "gpu";', 1, "joins this comment"),
        ('JobName = "a"\nTags = "gpu";', 1, "no ; at its end"),
        ('Arguments = "a;b";', 0, "misreads"),
        ('tags = "gpu";', 0, "letter case"),
        ("NumberOfGPUs = 2;", 0, "only a tag"),
        ("GPUNumber = 2;", 0, "only a tag"),
    ],
)
def test_what_dirac_would_misread_is_named(line, gpus, message):
    described = read(f'Executable = "work.sh";\n{line}')
    assert described.job.gpus.count == gpus and warned(described, "job:2", message)


def test_converting_to_jdl_mends_the_syntax():
    text = convert(read('Executable = "a"; // note\nJobName = "b"\nTags = {"gpu"};'), "dirac").text
    assert text == '[\n  Executable = "a";\n  JobName = "b";\n  Tags = {"gpu"};\n]\n'


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (['Tags = {"gpu"'], "lacks a closing }"),
        (["Site ="], "has no value"),
        (["Parameters = 0"], "outside the limits"),
        (["Parameters = 900", "ParameterFactor = 99"], "grow without bound"),
        (["A = " + "{" * 99], "nested deeper"),
        (['Parameters.A = {"a"}', "Parameters = 2"], "list of 2 values"),
    ],
)
def test_bad_files_are_refused_with_the_line(attributes, message):
    error = refusal(jdl, *attributes)
    assert error.startswith("job:3: ") and message in error


def test_dirac_keeps_every_attribute_and_other_targets_name_them():
    described = jdl('Tags = {"GPU", "long"}', "CPUTime = 600", 'InputSandbox = {"LFN:/a", "b"}')
    home = adapted(described, "dirac").job
    assert home.inputs == ("b",)
    assert set(home.native["dirac"]) == {
        *('Tags = {"GPU", "long"}', "CPUTime = 600", 'InputSandbox = {"LFN:/a"}')
    }
    away = adapted(described, "local")
    assert warned(away, 'job:3: Tags = {"long"}') and warned(away, "job:4: CPUTime")
    assert warned(away, "job:5", "LFN:/a")
