from processes import run


def test_a_compile_whose_frames_are_kept_is_freed_safely(tmp_path):
    script = f"""
        import gc, sys, miopen_py as mi
        from solvers.cpu.jit import compiler

        frames, builder = [], compiler.Builder
        compiler.Builder = lambda isa: frames.append(sys._getframe(1)) or builder(isa)  # as a traceback would
        handle = mi.Handle(cache_dir={str(tmp_path)!r})
        mi.find_embedding(mi.EmbeddingProblem(tables=[(9, 4)], batch=1), handle).compile()
        frames.append(frames)
        print(len(frames) > 1)
        del frames
        gc.collect()
    """
    assert run(script).strip() == "True"
